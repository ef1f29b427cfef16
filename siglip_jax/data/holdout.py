"""Choose pictures for evaluation by their content, each together with its copies."""

from collections.abc import Callable, Set

from siglip_jax.errors import UserError

SCAN = 20_000  # A holdout is a fraction of at most so many pictures, however large the source is.


def hold_out(
    name: str,
    pictures: Set[int],
    fraction: float,
    copies: Callable[[int], set[int]],
    taken: Set[int],
    unfit: Set[int],
) -> set[int]:
    """The `fraction` of `pictures` with the lowest hashes, counting those already `taken`.

    Pictures that are `unfit`, since the model knows them, are chosen only if there are no others.
    """
    if len(pictures) < 2:
        raise UserError(
            f"{name}: found {len(pictures)} different pictures with a caption, too few for a "
            "holdout: run `siglip data` on the source to see why"
        )
    count = holdout_size(len(pictures), fraction, SCAN)
    chosen = set(pictures & taken)
    # A larger group, such as one placeholder in many sizes, would be most of the holdout.
    largest = max(count, min(len(pictures) // 2, 50))
    order = sorted(pictures)
    for avoided in (unfit, set[int]()):
        passed = set(avoided)
        for picture in order:
            if len(chosen) >= count:
                break
            if picture not in chosen and picture not in passed:
                group, is_whole = _group(picture, copies, largest, passed)
                (chosen if is_whole else passed).update(group)
        if chosen:
            return chosen
    raise UserError(
        f"{name}: its pictures are too alike for a holdout, being copies of a few: "
        "set data.eval_source, or data.holdout 0"
    )


def holdout_size(pictures: int, fraction: float, most: float) -> int:
    return min(max(round(fraction * min(pictures, most)), 1), pictures - 1)


def _group(
    picture: int, copies: Callable[[int], set[int]], largest: int, passed: Set[int]
) -> tuple[set[int], bool]:
    """A picture, its copies, their copies and so on; and whether all of them can be held out."""
    group, waiting = {picture}, [picture]
    while waiting:
        found = copies(waiting.pop()) - group
        group |= found
        waiting += found
        if len(group) > largest or not found.isdisjoint(passed):
            return group, False
    return group, True
