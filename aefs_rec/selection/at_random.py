"""`random`: fields drawn at random for each sample. The other early methods start from it."""

from torch import Tensor

from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.batch import Batch
from aefs_rec.embedding.vectors import DenseVectors, Vectors
from aefs_rec.features.schema import Schema
from aefs_rec.selection.method import Choice, Method
from aefs_rec.selection.noise import GumbelNoise
from aefs_rec.selection.quota import make_quota

# Methods learn about the fields at every step at first, and then at one step in this many.
PROBE_INTERVAL = 16
EAGER_STEPS = 1000
DIRECT_WEIGHT = 0.3
# All fields chase the same error, so beyond this many they share that weight, or they overshoot.
FULL_DIRECT_FIELDS = 40


class AtRandom(Method):
    def __init__(self, schema: Schema, config: ModelConfig, *, aux: bool = False) -> None:
        super().__init__(schema, config, aux=aux or config.fill, fill=config.fill)
        self.noise = GumbelNoise(len(schema))
        self.quota = make_quota(schema, config)
        self._direct_weight = DIRECT_WEIGHT * min(1, FULL_DIRECT_FIELDS / len(schema))

    def choose(self, batch: Batch, aux: Tensor | None) -> Choice:
        worth = self.gumbel(batch)
        if self.probing:
            self.quota.calibrate(worth, batch, self.tracking_rate)
        return Choice(self.quota(worth, batch))

    def forward(
        self, batch: Batch, choice: Choice, main: Vectors, aux: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if aux is None or not self.config.fill:
            return self.predict([main]), None
        # A field with only its narrow row learns slowly through the backbone alone.
        direct = self._direct_weight * aux[:, :, 0].sum(1)
        return self.predict([main, DenseVectors(aux)]) + direct, None

    @property
    def probing(self) -> bool:
        step = self.clock.step
        eager = step < max(EAGER_STEPS, self.warmup_steps)
        return self.training and (eager or step % PROBE_INTERVAL == 0)

    @property
    def tracking_rate(self) -> float:
        """How far running statistics move at a probe."""
        return max(0.1, 1 / (self.clock.step + 1))

    def gumbel(self, batch: Batch) -> Tensor:
        """[samples, fields] of noise: new at each training step, and fixed in scoring."""
        step = self.clock.step + 1 if self.training else 0
        return self.noise(batch.digests, self.clock.seed << 32 | step)
