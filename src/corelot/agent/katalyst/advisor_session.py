"""The built-in advisor, kept going on what a plugin last reported."""

import asyncio
import logging
import uuid
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from corelot.advise.advisor import Advisor, Recommendation
from corelot.advise.pool_load import PoolPart
from corelot.agent.katalyst.advisor_state import PluginReport, cpus_named, read_report
from corelot.agent.katalyst.constants import owner_name, shown
from corelot.agent.katalyst.encode_advice import encode_advice
from corelot.agent.katalyst.messages import AdviceRequest, AdviceResponse
from corelot.agent.katalyst.pod_meters import PodMeters
from corelot.agent.loops.sampler import Sampler
from corelot.model.cpuset import CpuSet
from corelot.model.topology import Topology

log = logging.getLogger(__name__)

Machine = Callable[[CpuSet], Topology]
"""Returns the plugin's machine, given the CPUs that it has named."""


class AdvisorSession:
    """The built-in advisor, fed with what a plugin reports."""

    def __init__(self, machine: Machine, *, overlap: bool) -> None:
        self._machine, self._overlap = machine, overlap
        self._advisor, self._sampler, self._meters = Advisor(), Sampler(), PodMeters()
        self._survey: PluginReport | None = None
        self._sizes: Mapping[PoolPart, int] = {}
        self._waiting: list[asyncio.Future[tuple[PluginReport, Recommendation]]] = []

    async def advise(self, request: AdviceRequest) -> AdviceResponse:
        """Answer with the next sample: the advisor learns from evenly spaced ones."""
        self._survey = read_report(
            request, self._machine(cpus_named(request)), overlap=self._overlap
        )
        self._waiting.append(answer := asyncio.get_running_loop().create_future())
        surveyed, recommendation = await answer
        return encode_advice(surveyed, recommendation, new_id=lambda: str(uuid.uuid4()))

    def take_sample(self) -> None:
        if self._survey is None:
            return
        given, pods = self._survey.sizing_input, self._survey.pods
        meters = self._meters.of(pods)
        sample = self._sampler.sample(meters, given.node_state)
        if len(meters) < len(pods):  # Those count with their requests, and would count twice.
            sample = replace(sample, unmanaged=0.0)
        recommendation = self._advisor.advise(given, sample)
        for part, size in recommendation.sizes.items():
            if size.cpus != self._sizes.get(part):
                log.info("%s gets %d: %s", shown(owner_name(*part)), size.cpus, size.change.why)
        self._sizes = {part: size.cpus for part, size in recommendation.sizes.items()}
        waiting, self._waiting = self._waiting, []
        for answer in waiting:
            if not answer.cancelled():
                answer.set_result((self._survey, recommendation))
