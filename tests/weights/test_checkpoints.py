"""Checkpoints as training leaves them."""

import argparse
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from projects import Project
from safetensors.torch import load_file, save_file
from torch import nn

from edgekiln.config.checkpoints import Checkpoints
from edgekiln.errors import KilnError
from edgekiln.weights.checkpoints import average as averaging
from edgekiln.weights.checkpoints.read import Reading
from edgekiln.weights.checkpoints.select import select, stored_config
from edgekiln.weights.layout import Layout
from edgekiln.weights.modules import fill, variant_of
from edgekiln.weights.tensor_file import Weights

OUT = Path("out.safetensors")


def net():
    return nn.ModuleDict({"fc": nn.Linear(2, 2), "body": nn.Sequential(nn.Linear(2, 2))})


def filled(value, model=None, dtype=torch.float32):
    return {name: torch.full_like(t, value, dtype=dtype) for name, t in (model or net()).state_dict().items()}


def save(name, content, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    save_file(content, name) if name.endswith(".safetensors") else torch.save(content, name, **options)


def mean(model=None, **settings):
    settings = Checkpoints.model_validate({"glob": "run/*"} | settings)
    reading = Reading(settings.key, settings.drop, settings.trust_pickle)
    layout = Layout(variants=[variant_of(model or net())])
    averaging.average([checkpoint.files[0] for checkpoint in select(settings)], layout, reading, OUT)
    return load_file(OUT)


def values(tensors):
    return {value for tensor in tensors.values() for value in tensor.flatten().tolist()}


def test_the_last_are_chosen_by_step_number():
    for value, step in enumerate((8000, 9000, 10000, 11000), 1):
        save(f"run/step_{step}.pt", filled(value))
    assert values(mean(average_last=2)) == {3.5}
    assert values(mean()) == {4}
    with pytest.raises(KilnError, match="asks for 5 checkpoints, but there are 4"):
        mean(average_last=5)


@pytest.mark.parametrize(
    "names",
    [
        ["epoch=3-step=900.ckpt", "epoch=10-step=2700.ckpt", "epoch=10-step=10000.ckpt"],
        ["checkpoint-500/model.safetensors", "checkpoint-1000/pytorch_model.bin"],
        ["epoch-2.pt", "epoch-12.pt"],
        ["epoch=9-val_loss=0.91.ckpt", "epoch=10-val_loss=0.25.ckpt"],
        ["v2_900_run1.pth", "v2_1000_run1_loss0.5.pth"],
        ["step_900.pt", "step_2k.pt", "step_1M.pt"],
        ["epoch_1_batch_900.pt", "epoch_2_batch_100.pt"],
    ],
)
def test_names_are_ordered_by_their_numbers(names):
    for value, name in enumerate(names):
        save(f"run/{name}", filled(value))
    chosen = select(Checkpoints(glob="run/*", average_last=len(names)))
    assert [checkpoint.name for checkpoint in chosen] == [name.split("/")[0] for name in names]
    assert values(mean()) == {len(names) - 1}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("last.pt", "no step number"),
        ("step_1_ema.pt", "both have the number 1"),
        ("epoch_5.pt", "different ways"),
    ],
)
def test_an_unknown_order_is_refused(other, message):
    save("run/step_1.pt", filled(1))
    save(f"run/{other}", filled(2))
    with pytest.raises(KilnError, match=message):
        mean()


def test_two_numbers_that_could_be_the_step_are_refused():
    save("run/model_900_acc81.pt", filled(1))
    save("run/model_1000_acc79.pt", filled(2))
    with pytest.raises(KilnError, match="more than one number could be the step"):
        mean()


@pytest.mark.parametrize("pattern", ["**.pt", "."])
def test_a_pattern_that_is_none_is_refused(pattern):
    with pytest.raises(KilnError, match="Write it like"):
        mean(glob=pattern)


def test_files_that_training_is_still_writing_under_a_scratch_name_are_passed_over():
    save("run/step_1.pt", filled(1))
    Path("run/step_2.pt.tmp").write_bytes(b"PK")
    Path("run/tmp-checkpoint-3").mkdir()
    assert values(mean()) == {1}


def test_an_explicit_list_and_a_named_best():
    for name, value in (("a.pt", 1), ("b.pt", 2), ("best.pt", 9)):
        save(f"run/{name}", filled(value))
    assert values(mean(glob=None, files=["run/a.pt", "run/b.pt"])) == {1.5}
    assert values(mean(best="best.pt")) == {9}
    with pytest.raises(KilnError, match=r"Did you mean 'run/best\.pt'"):
        mean(glob=None, best="run/bset.pt")


def save_with_loss(style, step, loss):
    if style == "trainer":
        save(f"run/checkpoint-{step}/model.safetensors", filled(step))
        history = [{"step": 0, "loss": 0.0}, {"step": step, "loss": loss}]
        Path(f"run/checkpoint-{step}/trainer_state.json").write_text(
            json.dumps({"global_step": step, "log_history": history})
        )
        return
    monitor = {"ModelCheckpoint{'mode': 'min'}": {"monitor": "loss", "current_score": torch.tensor(loss)}}
    save(
        f"run/step_{step}.pt",
        {"state_dict": filled(step)}
        | ({"loss": np.float64(loss), "callbacks": []} if style == "plain" else {"callbacks": monitor}),
    )


@pytest.mark.parametrize("style", ["plain", "lightning", "trainer"])
def test_the_best_by_a_stored_metric(style):
    for step, loss in ((1, 0.5), (2, 0.2), (4, 0.3), (8, 0.9)):
        save_with_loss(style, step, loss)
    assert values(mean(best={"metric": "loss", "mode": "min", "count": 2})) == {3}
    assert values(mean(best={"metric": "loss", "mode": "max"})) == {8}
    with pytest.raises(KilnError, match="Did you mean 'loss'"):
        mean(best={"metric": "los", "mode": "min"})


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: f"module.{name}",
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace("body.", "body._orig_mod."),
        lambda name: f"net.{name}",  # The attribute of a LightningModule.
    ],
)
def test_wrapper_prefixes_are_removed(wrap):
    expected = net().state_dict()
    save("run/1.pt", {wrap(name): tensor for name, tensor in expected.items()})
    torch.testing.assert_close(mean(), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
@pytest.mark.parametrize("siblings", [True, False])
def test_a_real_child_called_module_is_kept(prefix, siblings):
    model = nn.ModuleDict({"module": net()} | ({"fc": nn.Linear(2, 2)} if siblings else {}))
    save("run/1.pt", {prefix + name: tensor for name, tensor in model.state_dict().items()})
    torch.testing.assert_close(mean(model), dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("key", ["model", "state_dict", "model_state_dict"])
@pytest.mark.parametrize("zipped", [True, False])
def test_the_state_is_found_beside_the_optimizer(key, zipped):
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    model["fc"](torch.ones(2)).sum().backward()
    optimizer.step()
    content = {key: filled(2), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state(), "step": 3}
    save("run/1.pt", content, _use_new_zipfile_serialization=zipped)
    assert values(mean()) == {2}


def test_two_sets_of_weights_are_refused_until_key_chooses():
    save("run/1.pt", {"model": filled(1), "model_ema": filled(2)})
    with pytest.raises(KilnError, match=r"'model' and 'model_ema'.*`checkpoints.key`"):
        mean()
    assert values(mean(key="model_ema")) == {2}
    assert values(mean(key="model")) == {1}
    with pytest.raises(KilnError, match="Did you mean 'model_ema'"):
        mean(key="modelema")


def test_an_ema_in_the_same_state_dict_or_as_a_pickled_module_is_not_passed_over():
    both = {f"{prefix}.{name}": t for prefix, v in (("model", 1), ("model_ema", 2)) for name, t in filled(v).items()}
    save("run/1.ckpt", {"state_dict": both})
    with pytest.raises(KilnError, match="choose one with `key`"):
        mean()
    assert values(mean(key="model_ema")) == values(mean(key="state_dict.model_ema")) == {2}
    save("run/2.ckpt", {"model": filled(1), "model_ema": net()})
    with pytest.raises(KilnError, match="'model' and 'model_ema'"):
        mean()
    with pytest.raises(KilnError, match="trust_pickle"):
        mean(key="model_ema")


class Marker:
    """Unpickling it leaves a file behind."""

    def __reduce__(self):
        return open, ("ran", "w")


def test_lightning_hyperparameters_load_with_the_safe_loader():
    extras = {"root": Path("/data"), "args": argparse.Namespace(lr=0.1), "best": np.float64(0.5)}
    save("run/epoch=1-step=5.ckpt", {"state_dict": filled(2), "hyper_parameters": extras})
    assert values(mean()) == {2}


def test_a_pickle_with_project_classes_gives_its_tensors_and_runs_nothing():
    save("run/1.pt", {"model": filled(2), "project": Project("here"), "hook": Marker()})
    assert select(Checkpoints(glob="run/*"))[0].stored["project"] == {"folder": "here"}
    assert values(mean()) == {2}
    assert not Path("ran").exists()


def test_a_pickled_module_is_refused_by_class_until_trusted():
    model = net()
    save("run/1.pt", model)
    with pytest.raises(KilnError, match=r"torch.nn.modules.container.ModuleDict.*trust_pickle"):
        mean()
    torch.testing.assert_close(mean(trust_pickle=True), dict(model.state_dict()))


def test_an_extra_tensor_is_refused_until_dropped_and_a_missing_one_always():
    save(
        "run/1.pt",
        {f"module.{name}": t for name, t in (filled(1) | {"criterion.weight": torch.ones(2)}).items()},
    )
    with pytest.raises(KilnError, match=r"criterion.weight.*`checkpoints.drop`"):
        mean()
    for drop in ("criterion.weight", "criterion", "crit*"):
        assert mean(drop=drop).keys() == filled(1).keys()
    with pytest.raises(KilnError, match=r"lacks fc\.bias"):
        mean(drop=["criterion", "fc.bias"])


def save_sharded():
    first, second = ({n: t for n, t in filled(1).items() if n.startswith(part)} for part in ("fc", "body"))
    save("run/checkpoint-1/a.safetensors", first | {"body.0.bias": torch.full((2,), 7.0)})
    save("run/checkpoint-1/b.safetensors", second | {"fc.bias": torch.full((2,), 7.0)})
    index = dict.fromkeys(first, "a.safetensors") | dict.fromkeys(second, "b.safetensors")
    Path("run/checkpoint-1/model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def test_the_index_decides_between_shards_and_a_missing_one_is_refused():
    save_sharded()
    assert values(mean()) == {1}
    Path("run/checkpoint-1/b.safetensors").unlink()
    with pytest.raises(KilnError, match=r"shard b\.safetensors is missing"):
        mean()


def tied():
    model = nn.ModuleDict({"table": nn.Embedding(3, 2), "head": nn.Linear(2, 3, bias=False)})
    model["head"].weight = model["table"].weight
    return model


def test_tied_tensors_are_averaged_once_and_stay_tied():
    save("run/1.pt", filled(1, tied()))
    save("run/2.safetensors", {"head.weight": torch.full((3, 2), 3.0)})
    assert list(mean(tied(), average_last=2)) == ["table.weight"]
    model = fill(tied(), Weights(OUT))
    assert model["head"].weight is model["table"].weight
    assert values(model.state_dict()) == {2} == set(Weights(OUT)["head.weight"].flat)


def test_tied_tensors_that_differ_are_refused():
    save("run/1.pt", {"table.weight": torch.ones(3, 2), "head.weight": torch.zeros(3, 2)})
    with pytest.raises(KilnError, match="differ, but the model ties them"):
        mean(tied())


@pytest.mark.parametrize(
    ("dtype", "numbers", "expected"),
    [(torch.float16, [40000, 40000], 40000), (torch.bfloat16, [256, 1, 1, 1], 64.75)],
)
def test_narrow_floats_are_summed_wide(dtype, numbers, expected):
    for step, number in enumerate(numbers):
        save(f"run/{step}.pt", filled(number, dtype=dtype))
    assert values(mean(average_last=len(numbers))) == {expected}


def test_integer_and_bool_buffers_are_the_newest():
    model = nn.BatchNorm1d(2)
    model.register_buffer("seen", torch.tensor([False]))
    for step in (1, 2):
        save(f"run/{step}.pt", model.state_dict())
        model.num_batches_tracked += 2**40 + 1
        model.seen.logical_not_()
    result = mean(model, average_last=2)
    torch.testing.assert_close(result["num_batches_tracked"], torch.tensor(2**40 + 1))
    torch.testing.assert_close(result["seen"], torch.tensor([True]))


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "is incomplete"),
        (lambda path: path.write_bytes(b""), "is incomplete"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.write_text("outs:\n- md5: 0\n"), "dvc pull"),
        (
            lambda path: save(str(path), filled(1) | {"fc.bias": torch.tensor([0, torch.nan])}),
            "fc.bias holds NaN",
        ),
        (lambda path: save(str(path), filled(1) | {"fc.bias": torch.ones(3)}), r"fc.bias is \[3\]"),
        (lambda path: save(str(path), filled(1, dtype=torch.int8)), "unquantized"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(suffix, damage, message):
    for step in (1, 2, 3):
        save(f"run/{step}{suffix}", filled(step))
    damage(Path(f"run/2{suffix}"))
    with pytest.raises(KilnError, match=f"run/2{suffix}: .*{message}"):
        mean(average_last=3)
    with pytest.raises(KilnError, match=f"run/2{suffix}: .*{message}"):
        stored_config(select(Checkpoints(glob="run/*", average_last=3)), None) or mean(average_last=3)


def test_a_stored_config_is_passed_on_and_must_agree():
    def config(key=None):
        return stored_config(select(Checkpoints(glob="run/*", average_last=2)), key)

    for step in (1, 2):
        save(
            f"run/{step}.pt",
            {"model": filled(1), "config": argparse.Namespace(depth=2), "args": {"width": step}},
        )
    assert (config(), config(False)) == ({"depth": 2}, {})
    with pytest.raises(KilnError, match=r"run/2.pt: its model config differs .* in width"):
        config("args")


NUMBERS = st.lists(st.floats(-6e4, 6e4, width=32), min_size=1, max_size=5)
DTYPES = st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64])


def mean_of(numbers, dtype):
    for index, number in enumerate(numbers):
        save(f"run/{index}.pt", filled(number, dtype=dtype))
    return mean(glob=None, files=[f"run/{index}.pt" for index in range(len(numbers))])["fc.bias"].clone()


@given(NUMBERS, DTYPES, st.randoms())
def test_the_mean_is_the_exact_one_in_float32_in_any_order(numbers, dtype, random):
    exact = torch.tensor(numbers).to(dtype).double().mean().float().expand(2)
    for order in (numbers, random.sample(numbers, len(numbers))):
        torch.testing.assert_close(mean_of(order, dtype), exact, rtol=2**-23, atol=1e-10)


@given(NUMBERS, DTYPES)
def test_the_mean_of_copies_is_the_checkpoint(numbers, dtype):
    assert torch.equal(mean_of(numbers[:1] * len(numbers), dtype), torch.full((2,), numbers[0], dtype=dtype).float())


def test_grouping_does_not_change_the_bytes(monkeypatch):
    for step in (1, 2):
        save(f"run/{step}.pt", net().state_dict())
    mean(average_last=2)
    whole = OUT.read_bytes()
    monkeypatch.setattr(averaging, "_GROUP_ELEMENTS", 3)
    mean(average_last=2)
    assert OUT.read_bytes() == whole
