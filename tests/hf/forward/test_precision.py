import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

from tipguard.hf.forward.precision import FEWEST_TOKENS
from tipguard.hf.forward.running import run


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.types.add(args[0].dtype)
        return func(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=100, mlp_bias=True, **sizes)).bfloat16().eval()


@pytest.mark.parametrize(
    ("native", "count", "used"),
    [
        (False, FEWEST_TOKENS, torch.float32),
        (False, FEWEST_TOKENS - 1, torch.bfloat16),
        (True, FEWEST_TOKENS, torch.bfloat16),
    ],
)
def test_products_are_widened_only_where_that_pays(model, monkeypatch, native, count, used):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": native})
    tokens = torch.arange(count)[None]
    with Products() as products:
        scores = run(model, tokens).scores
    assert products.types == {used}
    assert model.dtype == torch.bfloat16
    torch.testing.assert_close(scores, model(tokens).logits[:, -1].float(), atol=0.01, rtol=0)
