"""Which nodes the next draft step goes on from.

One rule decides which requests get drafts, how deep and how branched. A row is worth the chance
that the target's text reaches its node, and costs the time that it adds to the step, at a *price*
in tokens a second. Most of that time is for reading the text's KV. A masked step reads it once for
all of a request's rows, which then share that cost by their worth.

The steps of a pass share one budget. There a row is judged with the chain that later steps could
draft below it, at the price that just fills the pass. Otherwise its first step would spend all.
"""

from typing import Annotated

import numpy as np

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.compiled import Floats, Record, array_of, compiled, inner, record
from sglang_spec.protocol.draft_reqs import MOST_LANES, UNKNOWN, Facts, Nodes, weigh
from sglang_spec.protocol.messages import CANDIDATES
from sglang_spec.protocol.slots import NO_SLOT

# That a target picks a drafter's first candidate, its second, and so on.
USUAL_CHANCES = (0.72, 0.12, 0.045, 0.02)
MIN_WORTH = 0.005
# A row makes the step longer, and so delays all later ones. It must bring this share of what the
# step brings for its time.
LEAST_SHARE = 0.4
READING_WORTH = 0.3  # of a token of the text that has no KV yet. No draft can come before it has.
_PRICES, _HALVINGS = (1.0, 1e6), 9  # of the search for a pass's price, which ends within 3%

# A node of 0 stands for the text's next unread tokens, one in each of so many rows.
PICK = record(
    entry="i8",
    node="i8",
    rows="i8",
    worth="f8",
    seconds="f8",
    reach="f8",  # of its last row, weighted like `worth`. 0 if the text is still unread after that.
    chain="i8",  # the most rows that the pass could draft below it
    # With as many of those as pay.
    profit="f8",
    total_s="f8",
)
Picks = Annotated[Array, array_of(PICK)]
TERMS = record(
    price="f8",  # the least
    step_s="f8",  # with no row of ours
    fixed_s="f8",  # of that, what is ours to pay
    row_s="f8",
    key_s="f8",
    most_rows="i8",
    width="i8",  # of a masked step, whose rows of a request read its KV together; otherwise 0
    most_s="f8",  # that the rows may add, with those of the pass's later steps
    later_steps="i8",  # the most of those
    most_unread="i8",  # tokens of a request that rows may catch up with
    ends_at="f8",  # the step, with no row of ours
    is_scarce="?",  # our time is, so nothing is drafted for a target that has stopped waiting
    last_step="i8",  # the number of the one whose tokens the device can pass on
)
Terms = Annotated[Array, array_of(TERMS)]


@compiled
def choose(facts: Facts, arena: Nodes, weights: Floats, all_terms: Terms) -> tuple[Array, float]:
    """Returns the picks, and the price below which none was taken. `weights` are by account.

    An ask is met once nothing more is worth its time.
    """
    terms = all_terms[0]
    picks = _open_nodes(facts, arena, weights, terms)
    price = least = _clearing_price(picks, terms) if terms.is_scarce else terms.price
    for _ in range(3):  # the price and the rows that pay depend on each other
        worth = seconds = 0.0
        for pick in picks:
            if _appraise(pick, price) > 0:
                worth, seconds = worth + pick.worth, seconds + pick.seconds
        price = max(least, LEAST_SHARE * worth / (terms.step_s + seconds))
    is_paying, is_worth_a_step = np.zeros(len(facts), np.bool_), False
    for pick in picks:
        insists = facts[pick.entry].floor == 0  # on drafts at any price, but not before others'
        is_paying[pick.entry] |= insists or _appraise(pick, least) > 0
        pick.profit = max(_appraise(pick, price), MIN_WORTH * insists)
        is_worth_a_step |= insists
    picks = _best(picks, facts, arena, terms)
    is_worth_a_step |= picks["profit"].sum() >= terms.price * terms.fixed_s
    for entry, req in enumerate(facts):
        is_open = is_paying[entry] and is_worth_a_step
        if req.is_asked and not (is_open or _is_busy(req, arena[entry], terms)):
            req.is_asked, req.is_unacknowledged = False, True
    return picks[: len(picks) * is_worth_a_step], least


@inner
def _clearing_price(picks: Array, terms: Record) -> float:
    """The highest at which the rows that pay would fill the pass, or else the least."""
    low, high = _PRICES
    for _ in range(_HALVINGS):
        price, seconds = np.sqrt(low * high), 0.0
        for pick in picks:
            seconds += (_appraise(pick, price) > 0) * pick.total_s
        low, high = (price, high) if seconds > terms.most_s else (low, price)
    cleared: float = max(low, terms.price)
    return cleared


@inner
def _is_busy(req: Record, nodes: Array, terms: Record) -> bool:
    """It waits for a prefill, or for a step that is on the device."""
    for node in nodes[1 : req.size]:
        if node.token == UNKNOWN:
            return True
    is_reading: bool = req.length - req.cached > terms.most_unread
    return is_reading


@inner
def _is_late(req: Record, terms: Record, rows_s: float) -> bool:
    """Its target will soon have more to say, and should not find a step under way."""
    minds = req.outcomes > 0 or (terms.is_scarce and req.floor > 0)
    is_late: bool = minds and req.has_stepped and terms.ends_at + rows_s > req.due_at
    return is_late


@inner
def _open_nodes(facts: Array, arena: Array, weights: Array, terms: Record) -> Array:
    """All from which an ask would have us go on."""
    picks, count = np.zeros((facts["size"] * facts["is_asked"]).sum(), PICK), 0
    for entry, req in enumerate(facts):
        is_over = _is_late(req, terms, 0.0)
        unread = req.length - req.cached
        if not req.is_asked or is_over or unread > terms.most_unread:
            continue
        first, weight = count, weights[req.account]
        # While its target verifies, the text and the pending nodes yield outcomes and no drafts.
        known_worth = READING_WORTH if terms.is_scarce and req.outcomes else 1.0
        if unread:
            pick, count = picks[count], count + 1
            pick.entry, pick.rows = entry, min(unread, terms.width or MOST_LANES, terms.most_rows)
            pick.reach = weight * (pick.rows == unread)
            pick.worth = weight * (known_worth + READING_WORTH * (pick.rows - 1))
        elif req.size + CANDIDATES <= m.MAX_NODES:
            weigh(req, arena[entry])
            for index in range(1, req.size):
                node = arena[entry, index]
                if _is_open(req, node, terms):
                    pick, count = picks[count], count + 1
                    pick.entry, pick.node, pick.rows = entry, index, 1
                    pick.reach = weight * node.reach
                    pick.worth = pick.reach * (known_worth if node.is_pending else 1.0)
        worth = picks[first:count]["worth"].sum()
        in_time = (req.due_at - terms.ends_at - terms.most_s) / terms.step_s
        for pick in picks[first:count]:
            readings = pick.worth / worth if terms.width else pick.rows
            pick.seconds = pick.rows * terms.row_s + readings * req.length * terms.key_s
            pick.chain = min(terms.later_steps, in_time) if in_time > 0 else 0
    return picks[:count]


@inner
def _is_open(req: Record, node: Record, terms: Record) -> bool:
    if node.slot != NO_SLOT or (node.token == UNKNOWN and node.step != terms.last_step):
        return False
    if node.level == 0 and not node.is_pending and req.outcomes_begun >= req.outcomes:
        return False
    is_wanted: bool = node.level < req.depth and node.survival >= req.floor
    return is_wanted and node.reach >= MIN_WORTH and node.depth < m.MAX_PATH


@inner
def _appraise(pick: Record, price: float) -> float:
    """Its profit with as much of its chain as pays, whose time it is given."""
    profit: float = pick.worth - price * pick.seconds
    reach, row_s, pick.total_s = pick.reach, pick.seconds / pick.rows, pick.seconds
    for _ in range(pick.chain):
        reach *= USUAL_CHANCES[0]
        if reach < price * row_s:
            break
        profit, pick.total_s = profit + reach - price * row_s, pick.total_s + row_s
    return profit


@inner
def _best(picks: Array, facts: Array, arena: Array, terms: Record) -> Array:
    """Those that bring most for their time, as many as the step holds."""
    chosen, count = np.empty(len(picks), PICK), 0
    rows_of, rows, seconds, total_s = np.zeros(len(facts), np.int64), 0, 0.0, 0.0
    outcomes_left = facts["outcomes"] - facts["outcomes_begun"]
    keeps_one = np.zeros(len(facts), np.bool_)  # for the outcome below a likelier pending node
    for place in np.argsort(-picks["profit"] / picks["total_s"], kind="mergesort"):
        pick, req = picks[place], facts[picks[place].entry]
        if pick.profit <= 0 or (count and total_s + pick.total_s > terms.most_s):
            break
        own = rows_of[pick.entry] + pick.rows
        has_room = own <= (terms.width or MOST_LANES)
        has_room = has_room and req.size + CANDIDATES * own <= m.MAX_NODES + 1
        has_room = has_room and not (count and _is_late(req, terms, seconds + pick.seconds))
        node = arena[pick.entry, pick.node]
        is_outcome = pick.node > 0 and node.level == 0 and not node.is_pending
        has_room = has_room and (
            outcomes_left[pick.entry] > keeps_one[pick.entry] or not is_outcome
        )
        more = terms.width * (own == pick.rows) if terms.width else pick.rows
        if has_room and rows + more <= terms.most_rows:
            outcomes_left[pick.entry] -= is_outcome
            keeps_one[pick.entry] |= pick.node > 0 and node.is_pending
            chosen[count], rows_of[pick.entry] = pick, own
            count, rows = count + 1, rows + more
            seconds, total_s = seconds + pick.seconds, total_s + pick.total_s
    return chosen[:count]
