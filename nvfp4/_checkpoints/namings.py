"""Lists the names that models give to the projections of a feed-forward block.

A *naming* lists gate, up and down in that order, or one layer that holds both gate and up, and then down.
A naming in `UNGATED` lists up and down.
"""

GATE, UP, DOWN, GATE_UP = "gate_proj", "up_proj", "down_proj", "gate_up_proj"

SEPARATE = (GATE, UP, DOWN)
FUSED = (GATE_UP, DOWN)
NUMBERED = ("w1", "w3", "w2")
GRANITE = ("input_linear", "output_linear")
OPENAI = ("mlp1", "mlp2")  # Other models use these names for an MLP that has no gate.
UNGATED = ((UP, DOWN), ("fc1", "fc2"))
