"""Who gets a batch slot and KV blocks, and who loses them."""

from tests.workers.scheduler.driver import Driver
from workers.protocol import Peer
from workers.scheduler.sequence import SequenceStatus


def test_slots_go_in_order_of_standing():
    driver = Driver(max_batch_size=2)
    late, first, second = (driver.submit(2, due_us=due_us) for due_us in (9, 1, 5))
    assert list(driver.step()) == [first, second]
    assert late.status is SequenceStatus.WAITING


def test_a_prompt_reserves_nothing_while_earlier_ones_fill_the_step():
    driver = Driver()
    driver.submit(40)
    later = driver.submit(4)
    driver.step()
    driver.step()
    assert later.lease is None
    assert driver.step()[later] == 4


def test_an_answer_takes_the_slot_of_a_prompt_which_goes_on_where_it_paused():
    driver = Driver(max_batch_size=1)
    prompt = driver.submit(40)
    driver.launch()
    answer = driver.submit(2, max_tokens=2, answer=[5])
    assert driver.launch().sequences == [answer]
    assert prompt.status is SequenceStatus.READY
    driver.settle()
    driver.settle()
    assert answer.is_finished
    assert driver.launch().forward.starts.tolist() == [16]


def test_no_later_prompt_gets_blocks_once_one_has_been_refused():
    driver = Driver(cache_tokens=16)
    driver.streams(1, prompt=6)
    large = driver.submit(12)
    small = driver.submit(2)
    driver.step()
    assert large.status is SequenceStatus.BLOCKED
    assert small.lease is None


def test_the_youngest_is_preempted_and_every_answer_still_ends():
    driver = Driver(cache_tokens=16)
    oldest, youngest = driver.streams(2, prompt=4, max_tokens=10)
    while not driver.scheduler.blocks.preemptions:
        driver.step()
    assert oldest.status is SequenceStatus.RUNNING
    assert youngest.lease is None
    while not youngest.is_finished:
        driver.step()
    assert oldest.is_finished
    assert driver.blocks_in_use == 0


def test_a_sequence_with_a_step_in_flight_is_not_preempted_until_that_has_settled():
    driver = Driver(cache_tokens=8)
    oldest, youngest = driver.streams(2, prompt=3)
    driver.launch()
    assert driver.launch() is None
    assert driver.scheduler.is_starved and youngest.lease
    driver.settle()
    assert driver.launch().sequences == [oldest]


def test_streams_with_room_go_on_while_an_older_one_waits_to_preempt():
    driver = Driver(cache_tokens=20)
    oldest, middle, youngest = (driver.submit(length) for length in (3, 5, 5))
    driver.step()
    driver.launch()
    assert driver.launch().sequences == [middle]
    driver.settle()
    assert driver.launch().sequences == [oldest, middle]
    assert youngest.lease is None


def test_blocks_that_are_taken_back_before_a_step_are_a_refusal_and_no_preemption(caplog):
    """Each step, the prompt's window frees a block, and then needs one again."""
    driver = Driver(4, window=4, max_batch_size=2, max_num_tokens=2, tokens_per_block=1)
    prompt = driver.submit(30, max_tokens=1)
    for _ in range(5):
        driver.step()
    stream = driver.submit(5, max_tokens=3, answer=[2])
    while not prompt.is_finished:
        driver.step()
        assert stream.status is SequenceStatus.BLOCKED
    assert (driver.scheduler.blocks.preemptions, caplog.text) == (0, "")
    while not stream.is_finished:
        driver.step()


def test_streams_that_pass_a_prompt_behind_a_recomputed_answer_leave_it_its_turn():
    """The prompt waits for tokens of the budget, so to hold the streams back would free nothing."""
    driver = Driver(cache_tokens=512)
    recomputed = driver.submit(2, max_tokens=300, answer=[5] * 200)
    prompt = driver.submit(4)
    passing = []
    while driver.table.unscheduled_of(recomputed) > 1:
        passing.append(driver.submit(1, max_tokens=2, answer=[5]))
        driver.step()
    assert sum(each.is_finished for each in passing) > 2 * driver.table.size
    assert prompt.status is SequenceStatus.RUNNING


def test_a_transfer_waits_for_a_slot_only_while_its_stream_could_pause_an_earlier_prompt():
    driver = Driver(max_batch_size=1)
    driver.submit(20)
    split = driver.submit(4, prefiller=Peer("context", "context", 100))
    driver.launch()
    assert driver.scheduler.next_to_receive([]) is None
    driver.launch()  # the earlier prompt's last chunk
    assert driver.scheduler.next_to_receive([]) is split
