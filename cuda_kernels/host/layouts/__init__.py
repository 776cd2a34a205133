"""The packed layouts of weights, with a NumPy packer for each that the tests compare with."""
