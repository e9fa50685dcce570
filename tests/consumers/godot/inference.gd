# Hands the plug-in's calls to inference.py, a line of JSON each way.
extends Object

var pipe: FileAccess


func Initialize(path: String, _batch_size: int) -> int:
	var arguments := [ProjectSettings.globalize_path("res://inference.py"), ProjectSettings.globalize_path(path)]
	pipe = OS.execute_with_pipe(OS.get_environment("ONNXRUNTIME_PYTHON"), arguments)["stdio"]
	return int(pipe.get_line())


func RunInference(obs: Dictionary, state_ins: int) -> Dictionary:
	pipe.store_line(JSON.stringify([obs, state_ins], "", false, true))
	return JSON.parse_string(pipe.get_line())


func FreeDisposables() -> void:
	pipe.close()
