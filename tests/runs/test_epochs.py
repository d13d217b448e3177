import numpy as np
from ignite.engine import Engine

from ignite_trackers import read_run, setup_tracking
from ignite_trackers.storage.epochs import add_mark, epochs_at


def test_epochs_of_one_length_need_two_marks_and_others_keep_theirs():
    marks = []
    for done, iteration in enumerate([0, 10, 20, 30, 35, 40]):
        add_mark(marks, iteration, done)
    assert marks == [[0, 0], [30, 3], [40, 5]]
    assert list(epochs_at(np.array([5, 35, 50]), [marks])) == [0.5, 4, 7]


def test_a_resume_with_another_epoch_length_keeps_the_earlier_epochs(folder):
    for length, state in [(10, None), (20, {"iteration": 20, "epoch_length": 20, "max_epochs": 3})]:
        trainer = Engine(lambda engine, batch: 1.0)
        with setup_tracking(folder, trainer, log_every_iters=10, trackers="jsonl"):
            if state:
                trainer.load_state_dict(state)
                trainer.state.epoch = 2
            trainer.run(range(length), max_epochs=None if state else 2)
    assert list(read_run(folder).epochs_at("loss-train/loss")) == [1, 2, 2.5, 3]
