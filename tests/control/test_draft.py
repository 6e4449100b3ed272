import pytest
import torch
from tipguard.control.draft import LONGEST_REWIND, Draft, Setback

from support import controller_for, tiny_model, tiny_tokenizer
from tipguard import Sampling


@pytest.mark.parametrize(("kept", "rewound"), [(4, False), (5, True)])
def test_a_reply_that_a_stop_string_cut_back_out_of_reach_is_stopped(kept, rewound):
    controller = controller_for(tiny_model(), tiny_tokenizer(), Sampling(do_sample=False), 1.0)
    rows = controller.start(torch.tensor([[1]]), torch.zeros(1, 1, 32))
    draft = Draft(controller, controller, rows, retries=3)
    for token in range(1, LONGEST_REWIND + 6):
        draft.step(torch.zeros(1, 1200), torch.tensor([token]), torch.zeros(1, 32))
        draft.take(token + 1, word_goes_on=False)
    draft.cut(kept)
    assert draft.rewind(Setback("tip", "loop", "it loops", 0.9, word=2, onset=2), sent=0) is rewound
    assert len(draft) == (4 if rewound else 0)
    assert any(event.kind == "tip" for event in draft.report(len(draft)).events)
