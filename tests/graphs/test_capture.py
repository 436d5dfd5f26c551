"""The captured graph is the model: its constants stay apart, and noise and unsaved state are refused."""

import owned
import pytest

from edgekiln.errors import KilnError


@pytest.mark.parametrize("write", ["a[0] = 1; b[3] = 2", "a.numpy()[0] = 1; b.numpy()[3] = 2"])
def test_two_constants_that_start_alike_stay_apart(tmp_path, write):
    body = f"a = torch.zeros(16); b = torch.zeros(16); {write}\nreturn self.first(frames * (a + 1) + (b + 1))"
    assert owned.project(tmp_path, body).ship("coreml", "net", "fp32")["verdict"] == "pass"


@pytest.mark.parametrize(
    ("modules", "term", "message"),
    [
        ("self.register_buffer('w', torch.randn(16), persistent=False)", "self.w", "Net: w is drawn anew"),
        ("self.first.w = torch.randn(16) * 1e-3", "self.first.w", r"Net: first\.w is drawn anew"),
        ("self.gain = float(np.random.rand())", "self.gain", "Net: gain is drawn anew"),
        ("", "1e-3 * torch.rand_like(frames)", r"model\.py, line 18: Net is random in eval mode \(rand_like\)"),
        ("", "1e-9 * torch.randn(16)", r"model\.py, line 18: Net is random"),
        ("", "functional.dropout(frames, 0.5)", r"line 18: Net is random in eval mode \(dropout\)"),
        ("", "1e-3 * float(np.random.rand())", "two outputs for one input: it draws random numbers"),
        ("np.random.seed(0)", "float(np.random.rand() > 0.8)", "it draws random numbers"),  # Seven draws give 0.
        ("self.register_buffer('calls', torch.zeros(1))", "1e-3 * self.calls.add_(1)", "forward pass changes calls"),
    ],
)
def test_noise_and_unsaved_state_are_refused(tmp_path, modules, term, message):
    project = owned.project(tmp_path, f"return self.first(frames + {term})", modules=modules)
    with pytest.raises(KilnError, match=message):
        project.ship("coreml", "net", "fp16")


def test_noise_is_refused_in_a_dynamic_graph_too(tmp_path):
    project = owned.project(tmp_path, "return self.first(frames + 1e-3 * torch.rand_like(frames))")
    with pytest.raises(KilnError, match=r"model\.py, line 18: Net is random"):
        project.build("results/graphs/net/dynamic.pt2")


def test_seeded_or_unused_random_values_and_idle_dropout_are_no_fault(tmp_path):
    modules = """
        self.register_buffer("seeded", torch.randn(16, generator=torch.Generator().manual_seed(1)), persistent=False)
        self.register_buffer("for_training", torch.randn(16), persistent=False)
        self.drop, self.leaky = nn.Dropout(0.5), nn.GRU(16, 16, 2, dropout=0.5, batch_first=True)
    """
    project = owned.project(
        tmp_path, "return self.leaky(self.drop(frames + self.seeded))[0]", modules=modules.strip("\n").rstrip()
    )
    project.set("graphs.net", {"model": "mine", "buckets": [3], "truncate": True})
    assert project.ship("coreml", "net", "fp32")["verdict"] == "pass"
