"""Compiles the program of one lane into a native function, with real branches and loops.

JAX lowers the lane to StableHLO (`program`), which `emitter` and `ops` write out as C++. One text
serves every target, whose differences are data (`dialects`). `cpu` and `cuda` build and launch it.
Nothing here knows about trees or ODEs, and `_lanes/kernel_choice.py` is the only way in.
"""
