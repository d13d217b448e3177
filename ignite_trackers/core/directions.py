"""What a key's name tells: its section and phase, and whether lower or higher is better."""

import re
from typing import NamedTuple

from ignite_trackers.core.keys import matches, words_of

_WORDS = {
    "lowest": re.compile(
        r"\w*loss(es)?|err|errors?|perplexity|ppl|bpc|bpb|bpd|nll|b?ce|xent|kld?|divergence|r?mse|msle|s?ma[ep]e?|l[12]"
        r"|[wcp]er|eer|fid|kid|fvd|lpips|ece|brier|epe|dist|distance|hausdorff|chamfer|regret|cost|latency|fpr|fnr"
    ),
    "highest": re.compile(
        r"acc\d*|accuracy|top\d*|precision|recall|f\d|f?score|auc|auroc|auprc|m?ap\d*|m?iou|dice|jaccard|psnr|ssim|snr"
        r"|bleu\d*|rouge\w*|meteor|cider|rew|rewards?|returns?|r2|pearson|spearman|mcc|kappa|ndcg|mrr|sensitivity"
        r"|specificity|success|match|likelihood|pq|fitness"
    ),
}
# COCO's figures, such as APl and AR100. Only their capitals tell them from other words.
_COCO = re.compile(r"(?<![A-Za-z])m?A[PR][sml]?(?![A-Za-z])")
_MAIN_SCORE = re.compile(r"\bm?ap\d*\b|\b(rew|reward|return)( mean)?$")
_HANDLERS_KEY = re.compile(r"(loss|metrics|range|lr|timing|throughput|grad|health)-([^/]+)/(.*)", re.DOTALL)


class Key(NamedTuple):
    """A handler's key is `section-phase/name`, as in `loss-train/mse`. Any other key has only a name."""

    section: str
    phase: str
    name: str


def split_key(key: str) -> Key:
    found = _HANDLERS_KEY.fullmatch(key)
    return Key(*found.groups()) if found else Key("", "", key)


class Directions(NamedTuple):
    """The user's glob patterns of keys for which lower, or higher, is better. They come before the names."""

    lower: tuple[str, ...] = ()
    higher: tuple[str, ...] = ()

    def best_of(self, key: str) -> str | None:
        """ "lowest", "highest", or None if the name doesn't tell."""
        section, _, name = split_key(key)
        if section not in ("loss", "metrics", "throughput"):
            name = key
        for best, patterns in (("lowest", self.lower), ("highest", self.higher)):
            if matches(key, patterns) or matches(name, patterns):
                return best
        if key.startswith("throughput-"):
            return "highest"
        said = set(filter(None, map(_best_of_words, name.split("/"))))
        if not said and key.startswith("loss-"):
            return "lowest"
        return said.pop() if len(said) == 1 else None


def is_main_score(key: str) -> bool:
    """Whether it is what a detector or an agent is judged by: an average precision, or the reward."""
    return _MAIN_SCORE.search(_words(key)) is not None and Directions().best_of(key) == "highest"


def _words(text: str) -> str:
    return words_of(_COCO.sub(" ap ", text))


def _best_of_words(text: str) -> str | None:
    """The last word that tells counts, as in `dice_loss`. "Score" alone may be an error's, as in `brier_score`."""
    words = _words(text).replace("cross entropy", "ce").replace("log likelihood", "likelihood").split()
    if {"neg", "negative", "scale", "weight", "std", "count"} & set(words):
        return None
    if words[:1] == ["loss"] or words[1:2] == ["loss"]:  # Detectors put it first, as in `train_loss_dice`.
        return "lowest"
    told = [best for word in words if word != "score" for best, known in _WORDS.items() if known.fullmatch(word)]
    return told[-1] if told else None
