"""The settings files of deployment programs, each read into policyport's own format of a controller."""
