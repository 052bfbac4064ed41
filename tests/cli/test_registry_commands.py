from support.command_line import refusal, run_json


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


def test_doctor():
    families = {x["family"]: x for x in run_json("doctor", "--install", "x86")["families"]}
    assert families["x86"]["tools"][0]["found"]
    assert "cuda" in refusal("doctor", "--install", "coda")
