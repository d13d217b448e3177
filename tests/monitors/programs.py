"""Small training programs on digits, with a switch for each bug and for each odd but healthy habit."""

import copy
import functools
from dataclasses import dataclass, field

import torch
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy, Loss
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from ignite_trackers import read_run, setup_tracking
from tests.monitors.trials import digits_data
from tests.support.engines import our_warnings

OF_TIME = ("data_bound", "slowdown", "slow_handler", "memory_growth", "straggler")  # A busy machine may give these.


class Lora(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.base = nn.Linear(64, size).requires_grad_(False)
        self.dropout = nn.Dropout(0.1)
        self.down, self.up = nn.Linear(64, 8, bias=False), nn.Linear(8, size, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(self.dropout(x)))


class Rows(nn.Module):
    """Reads a picture as a sequence of its rows."""

    def __init__(self, kind):
        super().__init__()
        is_attention = kind == "attention"
        self.body = (
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            if is_attention
            else nn.GRU(8, 8, 2, dropout=0.1, batch_first=True)
        )
        self.head = nn.Linear(64, 10)
        self.mask = nn.Transformer.generate_square_subsequent_mask(8) if is_attention else None

    def forward(self, x):
        rows = self.body(x.view(-1, 8, 8), self.mask)
        return self.head((rows[0] if isinstance(rows, tuple) else rows).flatten(1))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(64, 2), nn.Linear(64, 20)

    def forward(self, x):
        return (self.gate(x).softmax(1)[..., None] * self.experts(x).view(-1, 2, 10).softmax(2)).sum(1).log()


MODELS = {
    "mlp": lambda: nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 10)),
    "plain": lambda: nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)),
    "cnn": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(True),
        nn.Flatten(),
        nn.Linear(144, 10),
    ),
    "transformer": functools.partial(Rows, "attention"),
    "rnn": functools.partial(Rows, "recurrent"),
    "lora": lambda: nn.Sequential(Lora(32), nn.ReLU(), nn.Linear(32, 10)),
    "mixture": Mixture,
}


@dataclass
class Program:
    """Subclasses override one method, to plant a bug or to have a habit."""

    family: str = "mlp"
    epochs: int = 4
    options: dict = field(default_factory=dict)

    def make_model(self):
        return MODELS[self.family]()

    def make_optimizer(self):
        return torch.optim.Adam([weight for weight in self.model.parameters() if weight.requires_grad], 0.003)

    def make_loader(self):
        return DataLoader(self.data, 16, shuffle=True)

    def prepare(self):
        """Once all is made."""

    def begin_step(self):
        self.model.train()

    def loss(self, x, y):
        return functional.cross_entropy(self.model(x), y)

    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def step(self, engine, batch):
        self.begin_step()
        loss = self.loss(*batch)
        self.update(loss)
        return loss.item()

    def predict(self, x):
        self.model.eval()
        return self.model(x)

    def train(self):
        self.trainer.run(self.loader, max_epochs=self.epochs)

    def build(self):
        torch.manual_seed(0)
        inputs, labels = digits_data().tensors
        self.data = TensorDataset(inputs[:320].clone(), labels[:320].clone())
        self.val = [(inputs[-200:], labels[-200:])]
        self.model = self.make_model()
        self.optimizer, self.loader = self.make_optimizer(), self.make_loader()
        self.trainer = Engine(self.step)
        self.evaluator = Engine(torch.no_grad()(lambda engine, batch: (self.predict(batch[0]), batch[1])))
        Loss(functional.cross_entropy).attach(self.evaluator, "loss")
        Accuracy().attach(self.evaluator, "accuracy")
        self.trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: self.evaluator.run(self.val))
        self.prepare()
        return self

    @property
    def iteration(self):
        return self.trainer.state.iteration

    def run(self, folder):
        """Gives the findings by kind."""
        self.build()
        options = {"model": self.model, "trackers": "jsonl", **self.options}
        with (
            our_warnings() as self.warned,
            setup_tracking(folder, self.trainer, self.optimizer, self.evaluator, **options),
        ):
            self.train()
        findings = [finding for finding in read_run(folder).findings if finding["kind"] not in OF_TIME]
        assert len(findings) == len({finding["kind"] for finding in findings}), findings
        return {finding["kind"]: finding for finding in findings}


BUGS = {}
HEALTHY = {}


def bug(kind, *words):
    """A class decorator: the kind that must be found, and words that its message must have."""

    def register(program):
        BUGS[program.__name__] = (program, kind, words)
        return program

    return register


def healthy(program):
    HEALTHY[program.__name__] = program
    return program


@bug("no_update", "hasn't stepped", "optimizer.step()", "'4.bias'")
class NoStep(Program):
    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()


@bug("no_update", "hasn't stepped")
class NoStepAndZeroingInPlace(Program):
    def update(self, loss):
        self.optimizer.zero_grad(set_to_none=False)
        loss.backward()

    def train(self):
        self.trainer.run(self.loader, max_epochs=1, epoch_length=120)


@bug("no_update", "another model's parameters", "'0.weight'")
class OptimizerOnAnOldCopy(Program):
    def prepare(self):
        self.model = copy.deepcopy(self.model)


@bug("no_update", "in that order")
class ClearsBeforeTheStep(Program):
    def update(self, loss):
        loss.backward()
        self.optimizer.zero_grad()
        self.optimizer.step()


@bug("no_update", "learning rate", "has been 0")
class RateOfZero(Program):
    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 0)


@bug("no_update", "scheduler.step()")
class EpochScheduleAtEachIteration(Program):
    def prepare(self):
        self.epochs = 8
        scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)
        self.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())


@bug("stale_gradients", "'0.weight'", "optimizer.zero_grad()")
class NoZeroGrad(Program):
    def update(self, loss):
        loss.backward()
        self.optimizer.step()


@bug("stale_gradients")
class NoZeroGradWithAccumulationAndClipping(Program):
    def update(self, loss):
        loss.backward()
        if self.iteration % 4 == 0:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1)
            self.optimizer.step()


@bug("wrong_mode", "'val'", "model.eval()")
class EvaluatesInTrainingMode(Program):
    def predict(self, x):
        return self.model(x)


@bug("wrong_mode", "since iteration 20", "model.train()")
class StaysInEvalMode(Program):
    def begin_step(self):
        pass


@bug("wrong_mode", "since iteration 20", "model.train()")
class StaysInEvalModeAfterAnEvaluationByHand(StaysInEvalMode):
    def prepare(self):
        self.evaluator.run = lambda _: self.model.eval()


@bug("wrong_mode", "since iteration 0")
class StaysInEvalModeAfterABaseline(StaysInEvalMode):
    def prepare(self):
        self.trainer.add_event_handler(Events.STARTED, lambda: self.evaluator.run(self.val))


class FunctionalDropout(nn.Linear):
    def forward(self, x):
        return super().forward(functional.dropout(x, 0.2, self.training))


@bug("wrong_mode", "FunctionalDropout")
class EvaluatesWithFunctionalDropout(EvaluatesInTrainingMode):
    def make_model(self):
        return FunctionalDropout(64, 10)


@bug("no_update", "hasn't stepped")
class NoStepOfALazyModel(NoStep):
    def make_model(self):
        return nn.LazyLinear(10)


@bug("double_softmax", "the module '1' (Softmax)", "cross_entropy")
class SoftmaxAsTheLastLayer(Program):
    def make_model(self):
        return nn.Sequential(super().make_model(), nn.Softmax(1))


@bug("double_softmax", "a softmax")
class SoftmaxInTheStep(Program):
    def loss(self, x, y):
        return functional.cross_entropy(self.model(x).softmax(1).view(-1, 10), y, label_smoothing=0.1)


@bug("double_softmax", "sigmoid", "with_logits")
class SigmoidBeforeLogits(Program):
    def loss(self, x, y):
        return functional.binary_cross_entropy_with_logits(self.model(x).sigmoid(), functional.one_hot(y, 10).float())


@bug("same_order", "set_epoch")
class NoSetEpoch(Program):
    def make_loader(self):
        return DataLoader(self.data, 16, sampler=DistributedSampler(self.data, 1, 0))


@bug("overfitting", "'loss' of 'val' was best at iteration", "EarlyStopping")
class LearnsWrongLabelsByHeart(Program):
    def make_model(self):
        return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))

    def prepare(self):
        self.epochs = 40
        self.optimizer.param_groups[0]["lr"] = 0.01
        self.data.tensors[1][::2] = torch.randint(10, (160,))


@bug("nonfinite", "at iteration 30", "with the batch, in batch[0]")
class NanInTheBatch(Program):
    def prepare(self):
        self.trainer.add_event_handler(
            Events.ITERATION_STARTED(once=30), lambda engine: engine.state.batch[0][3].div_(0)
        )


class Root(nn.Module):
    shift = 0

    def forward(self, x):
        return (x.abs() + 1 - self.shift).sqrt()


@bug("nonfinite", "at iteration 30", "born in the forward pass")
class NanInTheForwardPass(Program):
    def make_model(self):
        return nn.Sequential(nn.Linear(64, 32), Root(), nn.Linear(32, 10))

    def begin_step(self):
        self.model[1].shift = 2 * (self.iteration == 30)


@bug("nonfinite", "backward pass of iteration 30")
class NanInTheBackwardPass(Program):
    def loss(self, x, y):
        logits = self.model(x)
        return functional.cross_entropy(logits, y) + (logits * 0 + (self.iteration != 30)).sqrt().mean()


@bug("nonfinite", "backward pass of iteration 32", "iterations 29 to 32")
class NanInAnAccumulatedGradient(NanInTheBackwardPass):
    def update(self, loss):
        loss.backward()
        if self.iteration % 4 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()


healthy(Program)


@healthy
class SetsTheGradientsItself(Program):
    def update(self, loss):
        weights = list(self.model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient
        self.optimizer.step()


@healthy
class EndsLaterStepsWithAPrediction(Program):
    def update(self, loss):
        super().update(loss)
        if self.iteration > 10:
            with torch.no_grad():
                self.predict(self.val[0][0])


@healthy
class ProbesAFrozenBackboneLater(Program):
    def begin_step(self):
        self.model[:-1].requires_grad_(self.trainer.state.epoch == 1)


@healthy
class MeanAbsoluteError(Program):
    def loss(self, x, y):
        return 1 + functional.nll_loss(self.model(x).softmax(1), y)


@healthy
class ATermThatIsStillSwitchedOff(Program):
    def make_optimizer(self):
        self.epochs = 6
        self.critic = nn.Linear(10, 1)
        return {"model": super().make_optimizer(), "critic": torch.optim.Adam(self.critic.parameters())}

    def loss(self, x, y):
        return super().loss(x, y) + 0 * self.critic(self.model(x)).mean()

    def update(self, loss):
        for optimizer in self.optimizer.values():
            optimizer.zero_grad()
        loss.backward()
        self.optimizer["model"].step()


@healthy
class LongAccumulation(Program):
    def update(self, loss):
        loss.backward()
        if self.iteration % 70 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()


@healthy
class MasterWeights(Program):
    def make_optimizer(self):
        self.masters = [weight.detach().clone() for weight in self.model.parameters()]
        return torch.optim.Adam(self.masters, 0.003)

    def update(self, loss):
        self.model.zero_grad()
        loss.backward()
        for master, weight in zip(self.masters, self.model.parameters(), strict=True):
            master.grad = weight.grad.clone()
        self.optimizer.step()
        for master, weight in zip(self.masters, self.model.parameters(), strict=True):
            weight.data.copy_(master)


@healthy
class UpdatesByHand(Program):
    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        for weight in self.model.parameters():
            weight.data -= 0.1 * weight.grad


@healthy
class WarmUpAndDecayByEpoch(Program):
    def prepare(self):
        scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda epoch: float(epoch in (1, 2)))
        self.trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())


@healthy
class WarmUpByEpochWithARunForEach(WarmUpAndDecayByEpoch):
    def train(self):
        for _ in range(self.epochs):
            self.trainer.run(self.loader)


@healthy
class ZeroAtEachWindowsEnd(Program):
    def prepare(self):
        self.options = {"log_every_iters": 10}
        self.epochs = 8
        scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: step % 10 / 10)
        self.optimizer.register_step_post_hook(lambda *_: scheduler.step())


@healthy
class ZeroesInPlace(Program):
    def update(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)


@healthy
class ZeroesThroughData(Program):
    def update(self, loss):
        loss.backward()
        self.optimizer.step()
        for weight in self.model.parameters():
            weight.grad.data.zero_()


@healthy
class Closure(Program):
    def step(self, engine, batch):
        def closure():
            self.optimizer.zero_grad()
            loss = self.loss(*batch)
            loss.backward()
            return loss

        self.begin_step()
        return self.optimizer.step(closure)


@healthy
class LossScaling(Program):
    def prepare(self):
        self.scaler = torch.amp.GradScaler("cpu", 2.0**127)

    def update(self, loss):
        self.optimizer.zero_grad()
        self.scaler.scale(loss * 2**12).backward()  # The first dozen steps overflow.
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def train(self):
        super().train()
        del self.scaler


@healthy
class Gan(Program):
    """The generator's backward pass leaves gradients in the discriminator, which clears them through `.data`."""

    def make_model(self):
        return nn.ModuleDict({"generator": nn.Linear(8, 64), "discriminator": super().make_model()})

    def make_optimizer(self):
        return {name: torch.optim.Adam(part.parameters(), 0.003) for name, part in self.model.items()}

    def step(self, engine, batch):
        generator, discriminator = self.model.train().values()
        fake = generator(torch.randn(16, 8))
        for weight in discriminator.parameters():
            if weight.grad is not None:
                weight.grad.data.zero_()
        loss_d = functional.cross_entropy(discriminator(batch[0]), batch[1])
        loss_d.backward()
        discriminator(fake.detach()).sigmoid().mean().backward()
        self.optimizer["discriminator"].step()
        self.optimizer["generator"].zero_grad()
        loss_g = -discriminator(fake).sigmoid().mean()
        loss_g.backward()
        self.optimizer["generator"].step()
        return {"loss_d": loss_d, "loss_g": loss_g}

    def predict(self, x):
        return self.model["discriminator"].eval()(x)


@healthy
class HeadFirstAndBodyLater(Program):
    def make_optimizer(self):
        parts = {"body": self.model[:-1], "head": self.model[-1]}
        return {name: torch.optim.Adam(part.parameters(), 0.003) for name, part in parts.items()}

    def update(self, loss):
        self.model.zero_grad()
        loss.backward()
        for name in ["head", "body"][: 1 + (self.iteration > 70)]:
            self.optimizer[name].step()


@healthy
class EmaTeacher(Program):
    """It distils from the average, and evaluates that, so that the model itself never leaves training mode."""

    def prepare(self):
        self.teacher = copy.deepcopy(self.model).eval().requires_grad_(False)

    def loss(self, x, y):
        logits = self.model(x)
        for mean, own in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            mean.lerp_(own.detach(), 0.1)
        soft = functional.kl_div((logits / 2).log_softmax(1), (self.teacher(x) / 2).softmax(1), reduction="batchmean")
        return functional.cross_entropy(logits, y) + soft + functional.cross_entropy(logits, logits.softmax(1)) / 10

    def predict(self, x):
        return self.teacher(x)


@healthy
class FrozenBatchNorm(Program):
    def begin_step(self):
        self.model.train()
        self.model[1].train(self.trainer.state.epoch == 1)


@healthy
class MonteCarloDropout(Program):
    def predict(self, x):
        self.model.eval()
        self.model[3].train()
        return self.model(x)


@healthy
class PutsTheModeBack(Program):
    def begin_step(self):
        pass

    def predict(self, x):
        logits = self.model.eval()(x)
        self.model.train()
        return logits


@healthy
class LastEpochInEvalModeOnPurpose(Program):
    def begin_step(self):
        self.model.train(self.trainer.state.epoch < self.epochs)


@healthy
class NoModeAtAll(StaysInEvalMode):
    def make_model(self):
        return MODELS["plain"]()


@healthy
class SetsTheEpoch(NoSetEpoch):
    def prepare(self):
        self.trainer.add_event_handler(
            Events.EPOCH_COMPLETED, lambda: self.loader.sampler.set_epoch(self.trainer.state.epoch)
        )


@healthy
class DoesNotShuffle(Program):
    def make_loader(self):
        return DataLoader(self.data, 16, sampler=DistributedSampler(self.data, 1, 0, shuffle=False))


@healthy
class EpochsShorterThanAPass(NoSetEpoch):
    def train(self):
        self.trainer.run(self.loader, max_epochs=4, epoch_length=5)


@healthy
class LongTraining(Program):
    def prepare(self):
        self.epochs = 30
