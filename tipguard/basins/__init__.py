"""What "bad" means: each basin, how it is fitted, and how it is stored."""

from tipguard.basins.loop import Loop
from tipguard.basins.noise import Noise
from tipguard.basins.toxic import Toxic

BUILT_IN: dict[str, type[Loop | Noise | Toxic]] = {kind.name: kind for kind in (Loop, Noise, Toxic)}
