import pytest
import tvm

import tensorize
from tensorize.support import host
from tensorize.targets.parse import parse_target

X86 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu"}


@pytest.mark.parametrize(
    ("target", "has", "lacks"),
    [
        ("X86:SapphireRapids", "amx-int8", "neon"),
        ("znver4", "avx512bf16", "amx-tile"),
        ("x86:skylake-avx512", "avx512f", "avx512vnni"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=alderlake", "avxvnni", "avx512f"),
        ('{"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}', "fma", "avx512f"),
        (tvm.target.Target(X86 | {"mcpu": "cascadelake"}), "avx512vnni", "avx512bf16"),
        (X86 | {"mcpu": "znver4", "mattr": ["-avx512f"]}, "avx2", "avx512vnni"),
        (X86 | {"mattr": ["+avx512f"]}, "avx2", "avx512vnni"),
    ],
)
def test_spellings(target, has, lacks):
    features = parse_target(target).chip.features
    assert has in features and lacks not in features


def test_the_host_is_known_by_its_feature_bits(monkeypatch):
    monkeypatch.setattr(host, "features", lambda: frozenset({"avx", "avx2", "fma"}))
    assert {record.family for record in parse_target("HOST").chip.instructions} == {"avx2"}


@pytest.mark.parametrize("target", ["", "x86:", "x86:pentium9", "tpu:v4", "{", "llvm -mcpu=no", 7])
def test_an_unknown_target_lists_the_known(target, capfd):
    with pytest.raises(tensorize.TensorizeError, match=r"Unknown target.*host, x86:avx2"):
        parse_target(target)
    assert capfd.readouterr() == ("", "")


def test_a_near_miss_gets_a_suggestion():
    with pytest.raises(tensorize.TensorizeError, match="Did you mean x86:cascadelake"):
        parse_target("x86:cascadelak")
