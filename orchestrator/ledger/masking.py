"""Masks the secrets in an event, before it is written and again when it is read from an older ledger."""

from dataclasses import replace
from typing import Any

from orchestrator.config.as_written import with_masked_values
from orchestrator.config.swept_secrets import SweptMasks
from orchestrator.ledger import events
from trials.masking.messages import masked_messages
from trials.masking.settings import masked


def masked_event(event: events.Event, masks: SweptMasks) -> events.Event:
    """Leaves numbers, ids and fingerprints as they are, whatever a secret may be."""
    secrets = masks.secrets
    changes: dict[str, Any]
    match event:
        case events.Reported():
            record = masked_messages(event.record, secrets)
            return event if record is event.record else replace(event, record=record)
        case events.SweepStarted():
            config = masks.stored_config(event.config)
            changes = {
                "config": config,
                "written": with_masked_values(event.written, config),
                "first_settings": list(map(masks.params, event.first_settings)),
                "evidence": masked(event.evidence, secrets, "parameters.evidence"),  # It has swept values.
            }
        case events.TrialCreated():
            changes = {"params": masks.params(event.params)}
            changes["settings"] = masked(event.settings, secrets)
        case events.TrialMutated():
            changes = {"params": masks.params(event.params)}
        case events.MlflowMoved():
            changes = {"mlflow": masked(event.mlflow, secrets, "mlflow")}
        case _:
            return masked_messages(event, secrets)
    return replace(event, **changes)
