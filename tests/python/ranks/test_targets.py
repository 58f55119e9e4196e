"""Targets whose tensors lie behind a `state_dict` method."""

import pytest
import torch

import tensorhaul
from support import assert_same_bits, assert_same_tensors


class Counter:
    value = torch.zeros(2)

    def state_dict(self):
        return {"value": self.value.clone()}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_nested_modules_and_stateful_objects_are_filled(tmp_path):
    saved = {"model": torch.nn.Linear(3, 2).state_dict(), "counters": [{"value": torch.randn(2)}]}
    torch.save(saved, tmp_path / "a.pt")
    target = {"model": torch.nn.Linear(3, 2), "counters": [Counter()]}
    assert tensorhaul.load_into(target, tmp_path / "a.pt") == ([], [])
    assert_same_tensors(target["model"].state_dict(), saved["model"])
    assert_same_bits(target["counters"][0].value, saved["counters"][0]["value"])
    with pytest.raises(KeyError, match=r"other\.weight"):
        tensorhaul.load_into({"other": target["model"]}, tmp_path / "a.pt")


def test_a_module_whose_state_is_a_copy_is_filled_or_refused(tmp_path):
    saved = {"weight": torch.randn(2, 3), "doubled": torch.randn(2, 3)}
    torch.save(saved, tmp_path / "a.pt")
    module = torch.nn.Linear(3, 2, bias=False)
    module.register_state_dict_post_hook(lambda m, state, *_: state.update(weight=m.weight + 0))
    tensorhaul.load_into(module, tmp_path / "a.pt")
    assert_same_bits(module.weight, saved["weight"])
    module.register_state_dict_post_hook(lambda m, state, *_: state.update(doubled=m.weight * 2))
    with pytest.raises(tensorhaul.UnsupportedError, match="doubled"):
        tensorhaul.load_into(module, tmp_path / "a.pt")
