"""Combines a window over the ranks: a roll call, then one collective among those that came."""

import os
import weakref
from collections import Counter
from typing import Any

import torch.distributed as dist

from ignite_trackers.core.device import HostCopy
from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.distributed.ranks import global_rank
from ignite_trackers.distributed.rendezvous import Rendezvous, RendezvousRequest, RendezvousResult, membership
from ignite_trackers.distributed.side_group import SideProcessGroup, buffer_device
from ignite_trackers.distributed.timeout import TimeoutRunner
from ignite_trackers.metrics.accumulator import MetricAccumulator
from ignite_trackers.metrics.result import Arrival, WindowResult

Plan = tuple[bool, int]

_NO_LINK = ["", ""]
_MOST_RANKS_NAMED = 8


class _PerGroup:
    """What all exchanges on one group share. One link serves them, since each NCCL communicator costs GPU memory."""

    def __init__(self) -> None:
        self.uses: Counter[str] = Counter()
        self.link: SideProcessGroup | None = None
        self.link_name = _NO_LINK


_per_group: weakref.WeakKeyDictionary[Any, _PerGroup] = weakref.WeakKeyDictionary()


def _store_of(group: Any, name: str) -> Any:
    """torch.distributed has no public accessor for a group's store in the older releases that we support."""
    store = dist.distributed_c10d._get_process_group_store(group)
    # torchrun keeps its store when it restarts the workers.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return dist.PrefixStore(f"ignite_trackers/{attempt}/{name}", store)  # type: ignore[attr-defined]


class Exchange:
    """One rank's side of one reducer. The nth exchange of a `name` on one rank pairs with the nth on the others."""

    def __init__(self, name: str, group: Any, timeout: float, errors: ErrorReporter) -> None:
        self.timeout, self._errors = timeout, errors
        self._group = group and weakref.ref(group)  # So that `destroy_process_group` frees the store and its port.
        self._place = [0, 0]
        self._lost = False
        self.ranks = dist.get_process_group_ranks(group) if group else [global_rank()]
        self.is_alone = not group
        self._member = dist.get_rank(group) if group else 0
        if group:
            self._shared = weakref.proxy(_per_group.setdefault(group, _PerGroup()))
            self._shared.uses[name] += 1
            self._name = f"{membership(self.ranks)}/{name}/{self._shared.uses[name]}"
            self._rendezvous = Rendezvous(self._name, self._member, len(self.ranks))
            self._runner = TimeoutRunner()

    @property
    def rank(self) -> int:
        return self.ranks[self._member]

    def serves(self, group: Any) -> bool:
        if self._group:
            return self._group() is group
        return group is None and self.rank == global_rank()

    def begin_run(self, at_least: int = 0) -> None:
        self._place = [max(self._place[0] + 1, at_least), 0]

    def close(
        self, window: MetricAccumulator, iteration: int, plan: Plan | None = None
    ) -> tuple[WindowResult | None, Plan | None]:
        """Close the window. With a `plan`, only if the plan that the ranks agree on, which is returned, says so."""
        result, verdict = self._round(window, iteration, False, plan)
        return result, verdict.plan if verdict and verdict.plan else plan

    def finish(self, window: MetricAccumulator, iteration: int) -> WindowResult | None:
        """Close the run's last window, and keep answering until the ranks with more batches have ended too."""
        results = []
        while True:
            result, verdict = self._round(window, iteration, True, None)
            results += [result] if result else []
            if verdict is None or verdict.ended or verdict.place[0] != self._place[0]:
                if not self.is_alone:
                    self._runner.rest()
                return WindowResult.of_several(results) if results else None
            self._place = max(self._place, verdict.place)

    def alone(self, tallies: list[Any], iteration: int) -> WindowResult | None:
        """A window from this rank's numbers only. It is partial if the group has other ranks."""
        arrivals = [Arrival(tally.meters, [self._member], HostCopy(tally.stats[None])) for tally in tallies]
        return WindowResult(arrivals, self.ranks, iteration) if arrivals else None

    def _round(
        self, window: MetricAccumulator, iteration: int, ended: bool, plan: Plan | None
    ) -> tuple[WindowResult | None, RendezvousResult | None]:
        self._place = [self._place[0], self._place[1] + 1]
        group = self._group and not self._lost and self._group()
        verdict, is_member = self._attend(group, window, iteration, ended, plan) if group else (None, False)
        if verdict is None or not is_member:
            if plan and verdict and verdict.place[0] == self._place[0]:
                self._place = verdict.place  # By the clock there is no telling which rounds it missed.
            return (self.alone(window.close(), iteration) if plan is None or plan[0] else None), verdict
        if not verdict.exchange:
            return None, verdict
        tallies, absent = window.close(), set(verdict.absent)
        iteration = verdict.iteration  # That of the rank with the most batches.
        members = [member for member in range(len(self.ranks)) if member not in absent]
        if len(members) > 1:
            meters = self._rendezvous.meters
            try:
                stats = self._link(group, verdict, members).all_gather(tallies, meters, self.timeout)
                return WindowResult([Arrival(meters, members, stats)], self.ranks, iteration), verdict
            except (RuntimeError, OSError) as error:
                self.collective_failed(_brief(error))
        return self.alone(tallies, iteration), verdict

    def collective_failed(self, how: str) -> None:
        """The link is then dead on every rank. The next round makes a new one, and names the rank if it is gone."""
        if self._group and self._group():
            self._shared.link_name = _NO_LINK
            self._distrust_link()
        self._report("collective", f"A rank died or stalled in the middle of combining a window ({how}).")

    def _attend(
        self, group: Any, window: MetricAccumulator, iteration: int, ended: bool, plan: Plan | None
    ) -> tuple[RendezvousResult | None, bool]:
        tallies, agreed = window.tallies(), self._rendezvous.meters
        mine = [meter for tally in tallies if tally.meters != agreed for meter in tally.meters]
        known = set(agreed) if mine else ()
        new_meters = [meter for meter in mine if meter not in known]
        answer = RendezvousRequest(
            self._member, self._place, iteration, ended, bool(tallies), self._shared.link_name, new_meters, plan
        )
        patience = self.timeout - min(self.timeout / 5, 1.0)  # The rest is for reaching the verdict.
        try:
            store = _store_of(group, self._name)
            verdict, is_member = self._runner.run(
                lambda: self._rendezvous.attend(store, answer, patience), self.timeout
            )
        except (RuntimeError, OSError, KeyError) as error:
            self._lost = not isinstance(error, TimeoutError)
            state = "has ended or died" if self._lost else "is frozen"
            self._report("store", f"The process that hosts the job's store, usually rank 0, {state} ({_brief(error)}).")
            return None, False
        if not is_member:
            self._report(
                "late",
                f"This rank, rank {self.rank}, came after the others had stopped waiting for it, "
                "or has run this engine less often than they have.",
            )
        elif verdict.absent:
            self._report_absent(verdict)
        return verdict, is_member

    def _link(self, group: Any, verdict: RendezvousResult, members: list[int]) -> SideProcessGroup:
        shared = self._shared
        if shared.link_name[0] != verdict.link:
            self._distrust_link()
            shared.link = None
            store, device = _store_of(group, f"link/{verdict.link}"), buffer_device(group)
            position = members.index(self._member)
            shared.link = TimeoutRunner().run(
                lambda: SideProcessGroup(store, position, len(members), device, self.timeout), self.timeout
            )
            shared.link_name = [verdict.link, membership(verdict.absent)]
        link: SideProcessGroup = shared.link
        return link

    def _distrust_link(self) -> None:
        if self._shared.link:
            self._shared.link.distrust()

    def _report_absent(self, verdict: RendezvousResult) -> None:
        self._distrust_link()
        ranks = [str(self.ranks[member]) for member in verdict.absent]
        more = f" and {len(ranks) - _MOST_RANKS_NAMED} more" if len(ranks) > _MOST_RANKS_NAMED else ""
        who = ", ".join(f"rank {rank}" for rank in ranks[:_MOST_RANKS_NAMED]) + more
        cause = (
            "Most likely the reducer is not attached there, or this engine doesn't run there: attach it on every "
            "rank, or pass local=True. If the ranks' step functions have different names, pass the same name=."
            if verdict.number == 1
            else "Most likely it has died or is stalled, as by a slow disk or data loader."
        )
        self._report(tuple(ranks), f"No answer from {who} within the reducer's {self.timeout:g} s. {cause}")

    def _report(self, subject: Any, what: str) -> None:
        self._errors.report(subject, f"{what} Training goes on, and windows are marked partial while this lasts.")


def _brief(error: Exception) -> str:
    return describe(error).partition("\n")[0][:200]
