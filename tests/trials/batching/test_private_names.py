"""Each fails when a library changes a private name that the batching core uses."""

import inspect

import torch
from torch.utils.data import DataLoader
from transformers import Trainer

from tests.trials.batching.support import build_model, collate, make_rows, make_trainer, weight_gap
from trials.batching import private_torch, private_transformers


def test_views_and_in_place_operators_are_told_from_allocations():
    aten = torch.ops.aten
    operators = (aten.add.Tensor, aten.add_.Tensor, aten.view.default)
    assert [private_torch.may_allocate(operator) for operator in operators] == [True, False, False]


def test_gradient_hooks_are_seen():
    plain, hooked, hooked_after = (torch.ones(1, requires_grad=True) for _ in range(3))
    hooked.register_hook(print)
    hooked_after.register_post_accumulate_grad_hook(print)
    assert [private_torch.has_gradient_hooks(each) for each in (plain, hooked, hooked_after)] == [
        False,
        True,
        True,
    ]


def test_an_optimizers_hooks_are_found():
    optimizer = torch.optim.SGD([torch.ones(1)])
    optimizer.register_step_pre_hook(print)
    optimizer.register_step_post_hook(repr)
    registries = [value for name, value in vars(optimizer).items() if private_torch.is_hook_registry(name)]
    assert {hook for registry in registries for hook in registry.values()} == {print, repr}


def test_a_compiled_model_is_unwrapped():
    model = torch.nn.Linear(1, 1)
    assert private_torch.uncompiled(torch.compile(model, backend="eager")) is model
    assert private_torch.uncompiled(model) is model


def test_persistent_workers_can_be_stopped():
    loader = DataLoader([1, 2], num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    private_torch.stop_workers(loader)
    assert not iterator._workers[0].is_alive()


def test_trainer_counts_items_and_moves_inputs(tmp_path):
    trainer, inputs = make_trainer(tmp_path, "llama"), collate(make_rows("bert-tokens", 4))
    assert 0 < private_transformers.stock_item_count(trainer, inputs) <= (inputs["labels"] != -100).sum()
    assert private_transformers.on_device(trainer, inputs).keys() == inputs.keys()
    assert "self._get_num_items_in_batch(" in inspect.getsource(Trainer.prediction_step)


def test_a_layer_is_checkpointed_with_the_function_that_we_set():
    model, calls = build_model("llama").train(), []
    layer = model.model.layers[0]
    layer.gradient_checkpointing = True
    setattr(layer, private_transformers.CHECKPOINT_FUNCTION, lambda run, *args: calls.append(1) or run(*args))
    model(torch.tensor([[2, 3]]), use_cache=False)
    assert calls == [1]


def test_trainer_keeps_its_evaluation_loaders_where_we_clear_them():
    assert "self._eval_dataloaders" in inspect.getsource(Trainer.get_eval_dataloader)


def test_trainer_hands_each_epoch_its_loader_by_name():
    assert (
        "train_dataloader=train_dataloader"
        in inspect.getsource(Trainer).partition("self._run_epoch(")[2][:200]
    )


def test_an_operators_arguments_get_their_names():
    named = private_torch.named_arguments(
        torch.ops.aten.uniform_.default, ("tensor", -1.0), {"generator": None}
    )
    assert named == {"self": "tensor", "from": -1.0, "generator": None}


def test_a_module_keeps_its_buffers_and_submodules_where_we_look():
    own = vars(torch.nn.Sequential(norm := torch.nn.BatchNorm1d(1)))
    assert own[private_torch.SUBMODULES] == {"0": norm}
    assert "running_mean" in vars(norm)[private_torch.BUFFERS]


def test_a_saved_model_loads_into_a_trainer_from_its_shards(tmp_path):
    saved = make_trainer(tmp_path, model=build_model("bert", initializer_range=1.0))
    saved.model.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
    trainer = make_trainer(tmp_path)
    assert len(list((tmp_path / "saved").glob("*.safetensors"))) > 1
    assert weight_gap(saved, trainer) > 1
    private_transformers.load_saved_model(trainer, str(tmp_path / "saved"))
    assert weight_gap(saved, trainer) == 0


def test_a_checkpoint_can_be_written_with_saving_turned_off(tmp_path):
    trainer = make_trainer(tmp_path, args={"max_steps": 2})
    trainer.train()
    private_transformers.write_checkpoint(trainer)
    written = {path.name for path in (tmp_path / "checkpoint-2").iterdir()}
    assert {
        "model.safetensors",
        "optimizer.pt",
        "scheduler.pt",
        "rng_state.pth",
        "trainer_state.json",
    } <= written
