"""What "bad" means: the interface of a basin, and the built-in ones."""

from tipguard.basins.base import AnyBasin
from tipguard.basins.harm.basin import Harm
from tipguard.basins.loop.basin import Loop
from tipguard.basins.noise import Noise
from tipguard.basins.toxic.basin import Toxic
from tipguard.basins.ungrounded.basin import Ungrounded

BUILT_IN: dict[str, type[AnyBasin]] = {kind.name: kind for kind in (Loop, Noise, Toxic, Harm, Ungrounded)}
DEFAULT = (Loop.name, Noise.name, Toxic.name)  # those of a guard that is given no policy
