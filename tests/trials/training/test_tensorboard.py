import struct

import pytest
from tensorboardX.proto.event_pb2 import Event

from tests.trials.training.support import ROWS, make_rows, parts, run, scored_on_test


def scalars(folder, tag):
    """Steps and values, as TensorBoard shows them: a new session hides the later steps of the last."""
    shown = []
    for path in sorted(folder.iterdir()):
        content = path.read_bytes()
        while content:  # a length, its checksum, an event, its checksum
            [length] = struct.unpack_from("<Q", content)
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            if event.HasField("session_log"):
                shown = [each for each in shown if each[0] < event.step]
            shown += [(event.step, each.simple_value) for each in event.summary.value if each.tag == tag]
    return shown


def test_logs_are_written_only_on_request(trial):
    assert not trial(lambda _: parts()).spec.tensorboard_dir.exists()


def test_the_logs_hold_the_records_metrics_once_across_a_restart(trial):
    ran = trial(lambda _: parts(test_dataset=make_rows()), tensorboard=True, stop_at=2)
    run(ran.spec)
    again = run(ran.spec)  # from step 2 again, as after a kill
    scored_on_test(ran.spec)
    steps, values = zip(*scalars(ran.spec.tensorboard_dir, "eval_loss"), strict=True)
    assert (steps, list(values)) == ((ROWS, 2 * ROWS), pytest.approx(again.scores))
    assert len(scalars(ran.spec.tensorboard_dir, "train_loss")) == 2
