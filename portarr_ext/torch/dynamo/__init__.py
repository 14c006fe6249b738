"""A compiled function under `torch.compile` and strict export. It loads when dynamo meets one."""
