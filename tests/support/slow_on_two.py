from tests.support.scripted import ScriptedExecutor


class SlowOnTwo(ScriptedExecutor):
    """Two devices are a third as fast as one."""

    def step_seconds(self, settings):
        return {1: 0.5, 2: 1.5}[settings.devices]
