"""Who gets room in the feature cache."""

from tests.workers.scheduler.driver import Driver
from workers.images.cache import FeaturePool
from workers.protocol import Image
from workers.scheduler.sequence import SequenceStatus


def submit(driver, name, due_us):
    """Its image fills the feature cache."""
    image = Image(digest=name, width=1, height=1, runs=((1, 8),), data=b"")
    return driver.submit(20, images=(image,), due_us=due_us)


def encode(supply):
    """Returns the sequences that waited for this."""
    supply.update()
    lacking = list(supply.lacking())
    for _, _, features in lacking:
        supply.features.finish(features)
    supply.update()
    return [sequence for sequence, _, _ in lacking]


def test_a_prompt_that_has_no_blocks_yet_gives_its_features_room_up_to_an_earlier_one():
    """It may be unable to get blocks until the earlier one has run."""
    driver = Driver(pool=FeaturePool(8, 1, False))
    supply = driver.scheduler.images
    later = submit(driver, b"later", due_us=9)
    assert encode(supply) == [later]
    earlier = submit(driver, b"earlier", due_us=1)
    assert encode(supply) == [earlier]
    assert later.status is SequenceStatus.LOADING


def test_a_prompt_that_is_being_prefilled_keeps_its_features():
    driver = Driver(pool=FeaturePool(8, 1, False), max_num_tokens=4)
    supply = driver.scheduler.images
    later = submit(driver, b"later", due_us=9)
    encode(supply)
    assert driver.step() == {later: 4}
    submit(driver, b"earlier", due_us=1)
    assert not encode(supply)
