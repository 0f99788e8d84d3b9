"""The typed expressions of generated programs. Each is valid and finite on every input.

A rule is a weight and a template. In a template, `<name>` stands for what the rules or the writer's
method of that name give. The simplest rule is first, because Hypothesis shrinks towards it.
"""


def evenly(words):
    return [(1, word) for word in words.split()]


# These cannot recurse for ever, and take the place of `RULES` deep in an expression.
LEAVES = {
    "small": evenly("1 2 3 4 5 8"),
    "constant": evenly("0 1 2 3 -1 -3 7"),
    "divisor": evenly("2 3 8 32 -2 -5"),
    "factor": evenly("0.5 0.9 0.75 1.1"),
    "fraction": evenly("0.5 0.25 0.7 1.5 -0.5 -1.3"),
    "level": evenly("0.5 0.4 0.6 0.7 0.8 0.9 0.95"),
    "label": evenly("0 1 2"),
    "truth": evenly("False True"),
    "order": evenly("> < >= <="),
    "compare": evenly("> < >= <= == !="),
    "size": evenly("width height"),
    "pixels": evenly("48 40 50 64 100"),
    "whole": [(3, "<count>"), (2, "<size>"), (2, "(width - height)"), (2, "<read_whole>")],
    "real": [(2, "float(found.scores.sum())"), (2, "(width / height)"), (2, "<read_real>")],
    "count": [(4, "len(found)"), (1, "found.scores.shape[0]"), (2, "int((<mask>).sum())")],
    "test": [(3, "len(found) <compare> <small>"), (2, "(<mask>).any()"), (1, "width > height")],
    "flag": [(1, "(len(found) <compare> <small>)"), (1, "bool((<mask>).any())")],
    "mask": [(3, "found.scores > <level>"), (1, "found.pred_classes == <label>")],
    "rows": [(1, "found[<mask>]"), (1, "found[:<small>]")],
    "scale": [(1, "<factor>")],
    "empty": [(3, "len(found) == 0"), (1, "not len(found)"), (1, "found.scores.numel() < 1")],
    "some": [(3, "len(found) > 0"), (2, "len(found)"), (1, "found.scores.numel() != 0")],
    "summary": [(1, f"found.scores{end}") for end in (".max()", ".mean()", ".min()", "[0]")],
}

RULES = {
    "whole": [
        (8, "<count>"),
        (4, "<constant>"),
        (4, "<read_whole>"),
        (3, "<size>"),
        (3, "(<whole> - <whole>)"),
        (2, "(<whole> + <constant>)"),
        (1, "(<whole> * <divisor>)"),
        (4, "(<signed> // <divisor>)"),
        (3, "(<signed> % <divisor>)"),
        (1, "(<signed> // max(<count>, 1))"),
        (1, "(<signed> % (<count> + 1))"),
        (1, "divmod(<signed>, <divisor>)[<side>]"),
        (2, "int(<real>)"),
        (2, "round(<real>)"),
        (1, "math.floor(<real>)"),
        (1, "math.ceil(<real>)"),
        (2, "min(<whole>, <whole>)"),
        (2, "max(<whole>, <constant>)"),
        (1, "abs(<signed>)"),
        (1, "int(<flag>)"),
        (2, "(<flag> + <flag>)"),
        (2, "(<whole> if <test> else <whole>)"),
        (1, "(<count> or <constant>)"),
    ],
    "side": evenly("0 1"),
    "signed": [(3, "(<whole> - <small>)"), (3, "(height - width)"), (1, "(-<whole>)")],
    "real": [
        (5, "<fraction>"),
        (4, "<read_real>"),
        (3, "float(found.scores.sum())"),
        (1, "found.scores.squeeze().sum().item()"),
        (4, "<statistic>"),
        (3, "(width / height)"),
        (4, "(<signed> / <divisor>)"),
        (3, "(<whole> * <fraction>)"),
        (2, "(<real> / max(<count>, 1))"),
        (2, "(<real> - <real>)"),
        (2, "(<real> * <fraction>)"),
        (1, "(<real> // <fraction>)"),
        (1, "(<real> % <divisor>)"),
        (1, "abs(<real>)"),
        (1, "min(<real>, <fraction>)"),
        (1, "max(<real>, <real>)"),
        (2, "(<real> if <test> else <fraction>)"),
        (1, "<by_size>"),
    ],
    "by_size": [
        (1, '{"128x96": 0.8, "48x64": 0.6}.get(f"{width}x{height}", 1.0)'),
        (1, "{(128, 96): 0.8, (40, 40): 0.6}.get((width, height), 1.0)"),
        (1, "{<small>: 0.8, <pixels>: 0.6}.get(<whole>, 1.0)"),
        (1, '(0.8 if <text> == "<pixels>" else 1.0)'),
    ],
    "text": [(2, 'f"{<size>}"'), (1, "str(<size>)"), (1, '"%d" % <size>')],
    "count": [
        (8, "len(found)"),
        (3, "len(<rows>)"),
        (1, "found.scores.numel()"),
        (2, "int((<mask>).sum())"),
        (1, "(<mask>).sum().item()"),
    ],
    "test": [
        (10, "<count> <compare> <small>"),
        (7, "(<mask>).any()"),
        (3, "(<mask>).all()"),
        (2, "(<mask>).sum() <compare> <small>"),
        (3, "found.scores.sum() <order> <small>"),
        (3, "<statistic> <order> <level>"),
        (2, "(<some> and <summary> <order> <level>)"),
        (2, "<empty>"),
        (2, "<some>"),
        (3, "<size> <compare> <pixels>"),
        (2, "width <compare> height"),
        (3, "<whole> <compare> <whole>"),
        (2, "<real> <order> <fraction>"),
        (2, "<side> < <count> <= <small>"),
        (1, "<count> in (<side>, <small>)"),
        (3, "(<test> and <test>)"),
        (3, "(<test> or <test>)"),
        (2, "not (<test>)"),
        (3, "<read_flag>"),
        (2, "<flag> is <truth>"),
        (1, "<flag> == <truth>"),
        (1, "<is_none>"),
        (1, "found.scores.squeeze().dim() == 0"),
    ],
    "flag": [
        (4, "(<count> <compare> <small>)"),
        (4, "bool(<test>)"),
        (2, "<read_flag>"),
        (1, "(<size> <order> <pixels>)"),
        (1, "(not <flag>)"),
        (1, "(<flag> & <flag>)"),
    ],
    "mask": [
        (8, "found.scores > <level>"),
        (2, "found.scores <order> <level>"),
        (4, "found.pred_classes <compare> <label>"),
        (1, "found.pred_boxes.tensor[:, 2] < <size> / 4"),
        (1, "found.scores > <level> * <scale>"),
        (1, "(<mask>) & (<mask>)"),
        (1, "~(<mask>)"),
    ],
    "rows": [
        (8, "found[<mask>]"),
        (4, "found[:<small>]"),
        (1, "found[:<whole>]"),
        (1, "found[-<small>:]"),
        (3, "found[found.scores.topk(min(<small>, len(found))).indices]"),
        (1, "found[found.scores.argsort(descending=True)[:<small>]]"),
        (1, "found[(<mask>).nonzero().squeeze(1)]"),
        (2, "<read_rows>"),
        (1, "(<rows> if <test> else found)"),
    ],
    # Positive, so that scores stay apart.
    "scale": [
        (6, "<factor>"),
        (2, "(<factor> if <test> else 1.0)"),
        (1, "(1 / (1 + abs(<real>)))"),
        (1, "(1 + <flag>)"),
    ],
    "vector": [
        (3, "found.scores"),
        (2, "found.scores.clone()"),
        (1, "found.scores[:<small>]"),
        (1, "found.scores[<mask>]"),
        (1, "found.scores * <scale>"),
    ],
}

# By the kind of a variable: its first value, later values, and the ways to update it.
FIRST = {
    "whole": [(3, "<constant>"), (1, "len(found)"), (1, "<size>")],
    "real": [(1, "1.0"), (1, "<fraction>")],
    "flag": [(1, "<truth>")],
    "rows": [(1, "found")],
    "maybe": [(1, "None")],
    "vector": [(1, "found.scores"), (1, "found.scores.clone()")],
}
WRITES = {
    "whole": [(2, "@ = <constant>"), (5, "@ = <whole>"), (2, "@ += <whole>"), (1, "@ //= 2")],
    "real": [(3, "@ = <fraction>"), (4, "@ = <real>"), (1, "@ *= <factor>"), (1, "@ -= <real>")],
    "flag": [(2, "@ = <truth>"), (3, "@ = <flag>")],
    "rows": [(1, "@ = <rows>")],
    "maybe": [(1, "@ = <rows>")],
    "vector": [
        (2, "@ *= <factor>"),
        (2, "@ = <vector>"),
        (1, "@.mul_(<scale>)"),
        (1, "@[@ > <level>] *= <factor>"),
        (1, "@[:<small>] += 0.125"),
    ],
}
# To the detections, whose number stays.
EDITS = [
    (5, "found.scores = found.scores * <scale>"),
    (2, "found.scores *= <factor>"),
    (1, "found.scores[<mask>] *= <factor>"),
    (1, "found.scores = torch.where(<mask>, found.scores * <factor>, found.scores)"),
    (1, "found.pred_classes = (found.pred_classes - <whole>) % 3"),
    (1, "found.pred_classes[<mask>] = <label>"),
    (1, "found.pred_boxes.tensor[:, 2:] += <count>"),
]

# Loops over the detections. Each start binds the number `n`, the tensor `score` and the int `kind`.
STARTS = [
    (3, ["for n, score in enumerate(found.scores.clone()):", "    kind = n % 3"]),
    (2, ["for score, kind in zip(found.scores, found.pred_classes.tolist()):", "    n = kind + 1"]),
    (2, ["for n in range(<count>):", "    score, kind = torch.ones(()) / (n + 1), n // 4"]),
    (1, ["for n in range(<count>, <side>, -2):", "    score, kind = torch.ones(()) / n, n % 3"]),
    (
        2,
        [
            "for one in found.pred_classes.unique():",
            "    n = kind = int(one)",
            "    score = one / 2",
        ],
    ),
]
ROUND_TESTS = [
    (3, "score > <level>"),
    (2, "kind == <label>"),
    (1, "n % 2"),
    (2, "kind in seen#"),
    (1, "len(kept#) > 1"),
    (1, "painted#[kind] > 0"),
    (2, "<test>"),
]
# By the kind of the variable `@`. None grows fast enough to overflow.
ROUND_WRITES = {
    "whole": [
        (2, "@ += 1"),
        (2, "@ = (@ * 2 + kind) % 7"),
        (1, "@ = n"),
        (1, "@ -= kind in (0, 2)"),
    ],
    "real": [(2, "@ += float(score)"), (1, "@ = max(@, float(score))"), (1, "@ *= <factor>")],
    "flag": [(1, "@ = not @"), (1, "@ = bool(score > <level>)")],
    "vector": [(1, "@ *= <factor>"), (1, "@ = @[@ != score]"), (1, "@ = @ * <factor>")],
    None: [
        (4, "kept#.append(score * <factor>)"),
        (1, "kept#.append(score)"),
        (2, "seen#[kind] = seen#.get(kind, 0) + n"),
        (2, "painted#[kind] += n + 1"),
        (1, "painted#[painted# <= kind] = n"),
        (2, "found.scores[found.pred_classes == kind] *= <factor>"),
    ],
}
BEFORE_ROUNDS = "kept#, seen#, painted# = [], {}, torch.zeros(3, dtype=torch.int64)"
AFTER_ROUNDS = [
    (2, "len(kept#) + 3 * sum(seen#.values()) + int(painted#.cumsum(0).sum())"),
    (1, "len([one for one in kept# if one > <level>]) + len(seen#) + int(painted#.max())"),
    (1, "(int(torch.stack(kept#).argmax()) if kept# else -1) + seen#.get(1, 5)"),
]
