import io
import pickle
import sys
import threading
from collections import Counter, defaultdict
from types import ModuleType

import pytest
from stable_baselines3 import A2C
from stable_baselines3.common import save_util

from sb3_dqn_lessons.callbacks.support.serialization import Pickler, serialize_model

SCRIPT = """
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

unused = bytes(1_000_000)
type Limit = int | None
type Tree = list[Tree] | Tensor
type Pair[T] = tuple[T, T]

@dataclass
class Node[T: Tensor]:
    parent: Node | None = None
    weights: Tensor | None = None
    limit: Limit = 2

class Point(NamedTuple):
    x: Tensor

class Base:
    def get_limit(self) -> Tensor:
        return Node().limit

class Child(Base):
    def get_limit(self, *, factor: Tensor = 3) -> Tree:
        return factor * super().get_limit()

def add_one(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args) + 1
    return wrapper

@add_one
def get_offset[T: Tensor](x: T, pair: Pair[int] = (), tree: Tree | None = None):
    return Point(x).x

def compute(limit: Limit = 10) -> int:
    return limit + Child().get_limit() + get_offset(100)
"""


@pytest.fixture
def model():
    return A2C("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [4]}, device="cpu")


def test_script_with_lazy_annotations_loads_without_its_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", script := ModuleType("__main__"))
    exec(SCRIPT, vars(script))
    payload = Pickler.dumps(script.compute)
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    compute = pickle.loads(payload)
    assert compute() == 10 + 3 * 2 + 101
    assert compute.__annotations__["limit"].__value__ == int | None
    assert len(payload) < 50_000 and b"sb3_dqn_lessons" not in payload


def test_stock_sb3_loads_dicts_with_any_keys(model):
    attributes = {"by_tuple": {(1, 2): 3}, "by_integer": [{1: 2}], "counts": Counter("aa"), "lists": defaultdict(list)}
    vars(model).update(attributes)
    original_serializer = save_util.data_to_json
    loaded = A2C.load(io.BytesIO(serialize_model(model)), device="cpu")
    for name, expected in attributes.items():
        assert getattr(loaded, name) == expected and type(getattr(loaded, name)) is type(expected)
    assert save_util.data_to_json is original_serializer


def test_error_names_the_attribute_that_cannot_be_pickled(model):
    model.mutex = threading.Lock()
    with pytest.raises(TypeError, match=r"attribute 'mutex'.*_excluded_save_params"):
        serialize_model(model)
