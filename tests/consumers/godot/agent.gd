# Plays observations.json, and writes actions.json. The test appends get_action_space().
extends AIController2D

var observations: Array = JSON.parse_string(FileAccess.get_file_as_string("res://observations.json"))
var actions := []


func get_obs() -> Dictionary:
	return {"obs": observations[actions.size()]}


func set_action(action) -> void:
	actions.append(action.values())
	if actions.size() == observations.size():
		FileAccess.open("res://actions.json", FileAccess.WRITE).store_string(JSON.stringify(actions))
		get_tree().quit()


