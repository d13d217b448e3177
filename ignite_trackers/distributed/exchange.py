"""Combines a window over the ranks: a rendezvous, then one collective among those that came."""

import os
import weakref
from collections import Counter
from typing import Any

import torch.distributed as dist

from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.distributed.rendezvous import Plan, Rendezvous, RendezvousRequest, RendezvousResult, membership
from ignite_trackers.distributed.side_group import SideProcessGroup, buffer_device
from ignite_trackers.distributed.timeout import TimeoutRunner
from ignite_trackers.metrics.accumulator import MetricAccumulator
from ignite_trackers.metrics.result import RankStats, WindowResult

_NO_SIDE_GROUP = ["", ""]
_MOST_RANKS_NAMED = 8


class _PerGroup:
    """What all exchanges on a group share. They have one side group, since each NCCL communicator costs GPU memory."""

    def __init__(self) -> None:
        self.uses: Counter[str] = Counter()
        self.side_group: SideProcessGroup | None = None
        self.side_group_name = _NO_SIDE_GROUP


_per_group: weakref.WeakKeyDictionary[Any, _PerGroup] = weakref.WeakKeyDictionary()


def _store_of(group: Any, name: str) -> Any:
    """torch.distributed has no public accessor for a group's store in the older releases that we support."""
    store = dist.distributed_c10d._get_process_group_store(group)
    # torchrun keeps its store when it restarts the workers.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return dist.PrefixStore(f"ignite_trackers/{attempt}/{name}", store)  # type: ignore[attr-defined]


class Exchange:
    """One rank's side of combining windows. The nth exchange of a `name` pairs with the nth on the other ranks."""

    def __init__(self, name: str, group: Any, timeout: float, errors: ErrorReporter) -> None:
        self.timeout = timeout
        self.errors = errors
        self.group = weakref.ref(group)  # So that `destroy_process_group` frees the store and its port.
        self.ranks = dist.get_process_group_ranks(group)
        self._member = dist.get_rank(group)
        self._shared = weakref.proxy(_per_group.setdefault(group, _PerGroup()))
        self._shared.uses[name] += 1
        self._name = f"{membership(self.ranks)}/{name}/{self._shared.uses[name]}"
        self._rendezvous = Rendezvous(self._name, self._member, len(self.ranks))
        self._runner = TimeoutRunner()
        self._place = [0, 0]  # The number of the run, and of the round within it.
        self._store_is_gone = False

    def begin_run(self, at_least: int = 0) -> None:
        self._place = [max(self._place[0] + 1, at_least), 0]

    def close(
        self, window: MetricAccumulator, iteration: int, plan: Plan | None = None
    ) -> tuple[WindowResult | None, Plan | None]:
        """Close the window. With a `plan`, only if the plan that the ranks agree on, which is returned, says so."""
        result, agreed = self._round(window, iteration, False, plan)
        return result, Plan(*agreed.plan) if agreed and agreed.plan else plan

    def finish(self, window: MetricAccumulator, iteration: int) -> WindowResult | None:
        """Close the run's last window, and keep answering until the ranks with more batches have ended too."""
        results = []
        while True:
            result, agreed = self._round(window, iteration, True, None)
            if result:
                results.append(result)
            if agreed is None or agreed.ended or agreed.place[0] != self._place[0]:
                self._runner.rest()
                return WindowResult.of_several(results) if results else None
            self._place = max(self._place, agreed.place)

    def collective_failed(self, how: str) -> None:
        """The side group is then dead on every rank. The next round makes a new one, and names a rank that is gone."""
        if self.group():
            self._shared.side_group_name = _NO_SIDE_GROUP
            self._distrust_side_group()
        self._report("collective", f"A rank died or stalled in the middle of combining a window ({how}).")

    def _round(
        self, window: MetricAccumulator, iteration: int, ended: bool, plan: Plan | None
    ) -> tuple[WindowResult | None, RendezvousResult | None]:
        self._place = [self._place[0], self._place[1] + 1]
        own_rank = self.ranks[self._member]
        group = None if self._store_is_gone else self.group()
        agreed, is_member = self._attend(group, window, iteration, ended, plan) if group else (None, False)
        if agreed is None or not is_member:
            if plan and agreed and agreed.place[0] == self._place[0]:
                self._place = agreed.place  # When windows close by the clock, it can't know how many it missed.
            stats = window.take() if plan is None or plan.closes else []
            return WindowResult.of_one_rank(stats, self.ranks, own_rank, iteration), agreed
        if not agreed.exchange:
            return None, agreed
        stats = window.take()
        members = sorted(set(range(len(self.ranks))) - set(agreed.absent))
        if len(members) > 1:
            keys = self._rendezvous.keys
            try:
                gathered = self._side_group(group, agreed, members).all_gather(stats, keys, self.timeout)
                return WindowResult(
                    [RankStats(keys, members, gathered)], self.ranks, own_rank, agreed.iteration
                ), agreed
            except (RuntimeError, OSError) as error:
                self.collective_failed(_brief(error))
        return WindowResult.of_one_rank(stats, self.ranks, own_rank, agreed.iteration), agreed

    def _attend(
        self, group: Any, window: MetricAccumulator, iteration: int, ended: bool, plan: Plan | None
    ) -> tuple[RendezvousResult | None, bool]:
        stats = window.stats()
        own_keys = [key for part in stats if part.keys != self._rendezvous.keys for key in part.keys]
        known = set(self._rendezvous.keys) if own_keys else ()
        new_keys = [key for key in own_keys if key not in known]
        request = RendezvousRequest(
            self._member, self._place, iteration, ended, bool(stats), self._shared.side_group_name, new_keys, plan
        )
        patience = self.timeout - min(self.timeout / 5, 1.0)  # The rest is for agreeing on who is absent.
        try:
            store = _store_of(group, self._name)
            agreed, is_member = self._runner.run(
                lambda: self._rendezvous.attend(store, request, patience), self.timeout
            )
        except (RuntimeError, OSError, KeyError) as error:
            self._store_is_gone = not isinstance(error, TimeoutError)
            state = "has ended or died" if self._store_is_gone else "is frozen"
            self._report("store", f"The process that hosts the job's store, usually rank 0, {state} ({_brief(error)}).")
            return None, False
        if not is_member:
            self._report(
                "late",
                f"This rank, rank {self.ranks[self._member]}, came after the others had stopped waiting for it, "
                "or has run this engine less often than they have.",
            )
        elif agreed.absent:
            self._report_absent(agreed)
        return agreed, is_member

    def _side_group(self, group: Any, agreed: RendezvousResult, members: list[int]) -> SideProcessGroup:
        shared = self._shared
        if shared.side_group_name[0] != agreed.side_group:
            self._distrust_side_group()
            shared.side_group = None
            store = _store_of(group, f"side group/{agreed.side_group}")
            arguments = (store, members.index(self._member), len(members), buffer_device(group), self.timeout)
            shared.side_group = TimeoutRunner().run(lambda: SideProcessGroup(*arguments), self.timeout)
            shared.side_group_name = [agreed.side_group, membership(agreed.absent)]
        side_group: SideProcessGroup = shared.side_group
        return side_group

    def _distrust_side_group(self) -> None:
        if self._shared.side_group:
            self._shared.side_group.distrust()

    def _report_absent(self, agreed: RendezvousResult) -> None:
        self._distrust_side_group()
        ranks = [str(self.ranks[member]) for member in agreed.absent]
        more = f" and {len(ranks) - _MOST_RANKS_NAMED} more" if len(ranks) > _MOST_RANKS_NAMED else ""
        who = ", ".join(f"rank {rank}" for rank in ranks[:_MOST_RANKS_NAMED]) + more
        cause = (
            "Most likely the reducer is not attached there, or this engine doesn't run there: attach it on every "
            "rank, or pass local=True. If the ranks' step functions have different names, pass the same name=."
            if agreed.number == 1
            else "Most likely it has died or is stalled, as by a slow disk or data loader."
        )
        self._report(tuple(ranks), f"No answer from {who} within the reducer's {self.timeout:g} s. {cause}")

    def _report(self, subject: Any, what: str) -> None:
        message = f"{what} Training goes on, and windows are marked partial while this lasts."
        self.errors.report((self._name, subject), message)


def _brief(error: Exception) -> str:
    return describe(error).partition("\n")[0][:200]
