from support.command_line import refusal, run_json

from tensorize.measure import instructions


def test_intrin_list_and_show():
    everything = run_json("intrin", "list")["instructions"]
    assert {"amx", "avx512", "avx2"} <= {x["family"] for x in everything}
    assert set(everything[0]) >= {"name", "family", "unit", "shape", "a", "b", "c"}
    on_avx2 = run_json("intrin", "list", "--target", "x86:avx2")["instructions"]
    assert {(x["family"], x["unit"]) for x in on_avx2} == {("avx2", "vector")}
    assert "avx2" in run_json("intrin", "show", on_avx2[0]["name"])["instructions"][0]["needs"]
    assert "does not have amx" in refusal("intrin", "show", "amx", "--target", "x86:avx2")
    assert "Did you mean" in refusal("intrin", "show", "amxx")


def test_intrin_verify():
    name = run_json("intrin", "list", "--target", "x86:avx2")["instructions"][0]["name"]
    checked = run_json("intrin", "verify", name)
    assert checked["ok"] and [(x["name"], x["ok"]) for x in checked["instructions"]] == [
        (name, True)
    ]


def test_a_target_selects_what_is_verified(monkeypatch):
    def pretend(record, target):
        return instructions.InstructionCheck(record.name, True, "none", target.chip.name)

    monkeypatch.setattr(instructions, "verify_instruction", pretend)
    checks = run_json("intrin", "verify", "--target", "x86:avx2")["instructions"]
    assert {check["name"].split(".m1")[0] for check in checks} == {
        "avx2.fma",
        "avx2.madd",
        "avx2.maddubs",
    }
    assert "does not have amx" in refusal("intrin", "verify", "amx", "--target", "x86:avx2")
    assert "no instruction to verify" in refusal("intrin", "verify", "--target", "x86:x86-64")


def test_doctor():
    families = {x["family"]: x for x in run_json("doctor", "--install", "X86")["families"]}
    assert families["x86"]["tools"][0]["found"]
    assert "x86, cuda" in refusal("doctor", "--install", "coda")
