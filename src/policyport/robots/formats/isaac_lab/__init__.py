"""The two files in which Isaac Lab describes a task. The robot's order of joints is the articulation's."""
