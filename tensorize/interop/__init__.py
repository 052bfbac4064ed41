"""For people who already use TVM: a schedule directive and a Relax pass."""
