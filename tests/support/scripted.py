"""An executor that trains nothing and reports the times that it is given, so that a test knows every figure."""

from raydp.core.events import Evaluated, Progress, RankInfo, RanksPlaced, StepTimings, TrialFinished, TrialStarted


class ScriptedExecutor:
    """Streams 8 steps that take `step_seconds(settings)` each. After every second one, `bleu` is 100 × lr × step."""

    def __init__(self, pool):
        pass

    def step_seconds(self, settings):
        return {1: 0.5, 2: 0.3125}[settings.devices]

    def run(self, spec, checkpoint):
        settings, rank = spec.settings, RankInfo(host="h", address="a", node_id="n", device="toy", threads=1, cores=8)
        yield RanksPlaced(ranks=(rank,) * settings.devices)
        yield TrialStarted(total_steps=8, metrics=("bleu",))
        for step in range(int(checkpoint or 0), 8, 2):
            seconds, samples = (self.step_seconds(settings),) * 2, (settings.global_batch,) * 2
            yield Progress(first_step=step, losses=(9.0 - step, 8.0 - step))
            yield StepTimings(first_step=step, seconds=seconds, samples=samples, steady=(True, True))
            yield Evaluated(step=step + 2, metrics={"bleu": 100 * settings.lr * (step + 2)})
        yield TrialFinished(step=8)
