"""ThinkTwice (Jia et al., 2023): a coarse plan, refined by looking where it leads and imagining what follows."""

from magicbev.heads.thinktwice.model import ThinkTwice

__all__ = ["ThinkTwice"]
