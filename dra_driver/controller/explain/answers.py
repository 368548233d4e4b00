"""Whether a pod can be placed, and why not. `explain` and the Events give this one answer."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dra_driver import phrases
from dra_driver.controller.cache import placement
from dra_driver.controller.cache.claims import Claim
from dra_driver.controller.cache.placement import Placement
from dra_driver.controller.explain import cel, doubts, obstacles
from dra_driver.controller.explain.budget import Budget, OverBudgetError
from dra_driver.controller.explain.explanations import MISSING_CLASS, NODES_EXCLUDED, UNDECIDED
from dra_driver.controller.explain.trial import Trial
from dra_driver.controller.explain.view import View
from dra_driver.model import Ref
from dra_driver.runtime.logs import printable

_NAMED = 3


class Question(NamedTuple):
    """Question is what decides a pod's answer. The pods of one job ask equal ones."""

    claims: tuple[Claim, ...]
    placement: Placement
    thorough: bool = True  # Otherwise devices are only counted.


class Answer(NamedTuple):
    """Answer has `placeable` None unless it is certain, and a reason if devices may be at fault."""

    placeable: bool | None
    reason: str = ""
    message: str = ""
    costly: bool = False  # It ran out of budget.


def question(claims: Iterable[Claim], where: Placement, *, thorough: bool = True) -> Question:
    alike = tuple(claim._replace(ref=Ref(), pods=(), owner_uid="") for claim in claims)
    return Question(alike, where, thorough)


def answer(view: View, asked: Question, seconds: float) -> Answer:
    """Takes little more than `seconds` of processor time, whatever the claims hold."""
    if asked.thorough:
        cel.environment()  # On a slow machine, starting the engine would use up the first budget.
    claims, selector, budget = asked.claims, asked.placement.selector, Budget(seconds)
    try:
        if short := view.explainer.pending(claims, selector, budget=budget):
            return Answer(False, short.reason, printable(short.message))
        result = _weigh(view, asked, budget) if asked.thorough else Answer(None)
    except OverBudgetError:
        result = _unsure("its claims cost too much to evaluate")._replace(costly=True)
    unsure = result.reason and result.placeable is None
    bound = view.explainer.bound(claims, selector) if unsure else ""
    message = f"{result.message}. It {bound}" if bound else result.message
    return result._replace(message=printable(message))


def _weigh(view: View, asked: Question, budget: Budget) -> Answer:
    asks = [ask for claim in asked.claims for request in claim.requests for ask in request]
    if missing := [ask.class_name for ask in asks if ask.class_name not in view.classes]:
        return Answer(False, MISSING_CLASS, f'DeviceClass "{missing[0]}" does not exist')
    trial = Trial(view, asked.claims, budget)
    refusals = {node: _refusal(view, asked, node, budget) for node in sorted(view.nodes)}
    allowed = [node for node, refusal in refusals.items() if not refusal]
    if fitting := [node for node in allowed if trial.fits(node)]:
        return _fit(trial, asked.placement, allowed, fitting)
    loose = doubts.loosely_checked(trial)
    if loose and any(trial.fits(node, loose) for node in allowed):
        cause = obstacles.name(trial, allowed)
        return _unsure(f"{cause}, but the scheduler checks that only in part within one request")
    least = doubts.cut_short(trial)
    if least and any(trial.fits(node, loose, least) for node in allowed):
        return _unsure(f"{obstacles.name(trial, allowed)}, but {doubts.MISCOUNTED}")
    return _misfit(trial, asked, refusals)


def _misfit(trial: Trial, asked: Question, refusals: Mapping[str, str]) -> Answer:
    view, selector = trial.view, asked.placement.selector
    allowed = [node for node, refusal in refusals.items() if not refusal]
    excluded = [node for node, refusal in refusals.items() if refusal]
    # A node that the pod selects, and that repels it, says more than one that it never wanted.
    repelling = [node for node in excluded if view.nodes[node].labels.items() >= selector]
    sentences = [obstacles.name(trial, allowed) + _withheld(view, allowed)] if allowed else []
    if elsewhere := list(filter(trial.fits, repelling or excluded)):
        names, why = phrases.name_some(elsewhere, _NAMED), _why(refusals, elsewhere)
        sentences.append(f"its claims would fit on {names}, but {why}")
    elif not allowed:
        why = _why(refusals, repelling or excluded) or "the cluster has none"
        sentences.append(f"the pod may not run on any node: {why}")
    message = ". Besides, ".join(sentences)
    if allowed and not repelling and (bound := view.explainer.bound(asked.claims, selector)):
        # The count of the whole class would seem to contradict a count of the selected devices.
        subject = "Selectors and taints aside, it" if obstacles.BEST_NODE in message else "It"
        message += f". {subject} {bound}"
    return Answer(False, UNDECIDED if allowed else NODES_EXCLUDED, message)


def _why(refusals: Mapping[str, str], nodes: Iterable[str]) -> str:
    counts = Counter(refusals[node] for node in nodes).most_common()
    causes = [f"on {n} of them {text}" if len(counts) > 1 else text for text, n in counts]
    return phrases.name_some(causes, _NAMED)


def _refusal(view: View, asked: Question, name: str, budget: Budget) -> str:
    budget.check()
    node = view.nodes[name]
    if not all(placement.admits(claim.nodes, name, node.labels) for claim in asked.claims):
        return "a claim of the pod is already allocated on another node"
    return asked.placement.refusal(name, node.labels, node.taints)


def _fit(trial: Trial, where: Placement, allowed: Sequence[str], fitting: Sequence[str]) -> Answer:
    for node in allowed:
        if hazard := trial.prospect(node).hazard or doubts.overreach(trial, node):
            return _unsure(f"{hazard}, and the scheduler gives up on the pod if it comes to that")
    doubt = {
        node: trial.prospect(node).doubt
        or doubts.tainted_by_default(trial)
        or doubts.needs_one_twice(trial, node)
        or doubts.misjudged(trial, node)
        or doubts.derailed(trial, node)
        for node in fitting
    }
    if not (sure := [node for node in fitting if not doubt[node]]):
        return _unsure(doubt[fitting[0]])
    message = f"its claims fit on {phrases.name_some(sure, _NAMED)}"
    if where.unread:
        return Answer(None, "", f"{message}. This did not check its {', '.join(where.unread)}")
    return Answer(True, "", message)


def _withheld(view: View, nodes: Sequence[str]) -> str:
    """A withdrawn NIC is in no slice, and may be the very one that a selector wants."""
    names = [
        f"{node} {nic.label} is {blocking.reason}"
        for node in nodes
        for nic in view.nics.get(node, {}).values()
        if (blocking := nic.conditions.blocking) and not nic.units
    ]
    return f". Not on offer: {phrases.name_some(names, _NAMED)}" if names else ""


def _unsure(why: str) -> Answer:
    return Answer(None, UNDECIDED, f"the cause is not certain: {why}")
