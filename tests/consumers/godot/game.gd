extends Node

# Debian's Godot has no .NET, so this script stands in for the plug-in's one C# class.
var inference: GDScript = preload("res://inference.gd")


func _enter_tree() -> void:
	inference.take_over_path("res://addons/godot_rl_agents/onnx/csharp/ONNXInference.cs")
	$Sync.deterministic_inference = "--draw" not in OS.get_cmdline_user_args()
