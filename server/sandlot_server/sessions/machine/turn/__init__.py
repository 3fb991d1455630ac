"""The phases of a turn, in the order of these files: preparing, prompting, reviewing, retrying, ending.
At any point it can be pausing.

A phase's function is called whenever the turn is in that phase with no effect under way. It starts an effect,
enters another phase, or waits. A function named for an input takes that effect's result.
"""
