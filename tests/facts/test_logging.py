import logging

from facts.support import half_trained, training_state


def test_levels(fact, caplog):
    """Each shows what it is given, be that a `.grad` of None, and changes nothing."""
    model = half_trained()
    before = training_state(model)
    caplog.set_level(logging.DEBUG, "training")
    for name in fact.methods:
        assert getattr(logging.getLogger("training"), name)("%s", model[0].weight.grad) is None
    assert caplog.messages == ["None"] * len(fact.methods) and "shows" in fact.traits
    assert training_state(model) == before
