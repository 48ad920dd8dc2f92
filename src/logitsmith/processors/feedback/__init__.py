"""Built-ins that steer or stop a sequence by how likely its tokens were."""
