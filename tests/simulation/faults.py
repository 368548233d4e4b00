"""What can befall a simulated cluster."""

from tests.simulation.world import SPINES

DEAD = ((1, 1), (1, 1), (1, 0), (0, 1))


def set_loss(card, outwards, inwards):
    card.disturb()
    card.loss_out, card.loss_in = outwards, inwards


def split(world, sides):
    """`sides` has a number for each card. Only cards of one side, or one leaf, stay in touch."""
    for card, side in sides.items():
        card.side = side
    for card in sides:
        if any(not world.chance(card, world.named[name]) for name in world.probers[card.name]):
            card.disturb()


def kill_spine(world, cards):
    world.dead_spines.add((cards[0].leaf[0], world.random.randrange(SPINES)))
    for card in cards:
        card.disturb()


def spoil_uplink(world, cards, loss):
    world.uplink_loss[cards[0].leaf] = loss
    for card in cards:
        card.disturb()


def start_or_end_pod(world, host, at):
    """Its netdevs move, so its probers go away and come back at new addresses."""
    host.upset, seconds = True, world.random.uniform(0.5, 3)
    for card in host.cards.values():
        world.later(at, card.close)
        world.later(at + seconds, card.reopen)


def power_off(world, host, at, noticed_after=40):
    host.upset = True
    world.later(at, host.kill)
    world.later(at + noticed_after, host.mark_absent)


def upset(world, host, at=None):
    """Restarts its agent, kills it for good, freezes it, or starves it again and again."""
    dice, at = world.random, world.random.uniform(0, 12) if at is None else at
    host.upset = True

    def freeze(seconds):
        host.disturb()
        host.frozen_until = max(host.frozen_until, world.now + seconds)

    match dice.choice(("restart", "restart", "kill", "freeze", "starve")):
        case "restart":
            world.later(at, host.kill)
            world.later(at + dice.uniform(0.5, 8), host.restart)
        case "kill":
            world.later(at, host.kill)
        case "freeze":
            world.later(at, freeze, dice.uniform(2, 12))
        case "starve":
            for _ in range(12):
                world.later(at, freeze, pause := dice.expovariate(1 / 0.7))
                at += pause + dice.uniform(0.01, 0.6)


def storm(world, hosts):
    """Upsets every peer of some good node at once, or up to 20 nodes, and the control plane too."""
    dice = world.random
    lonely = next(iter(dice.choice(hosts).cards.values()))
    around = [world.named[name].host for name in lonely.host.spec.peers.get(lonely.device, ())]
    at = dice.uniform(0, 6)
    for host in dict.fromkeys([*around, *dice.sample(hosts, dice.randint(0, min(len(hosts), 20)))]):
        upset(world, host, at if dice.random() < 0.7 else None)
    for host in dice.sample(hosts, min(len(hosts) // 2, 5)):
        world.later(dice.uniform(0, 12), setattr, host, "offline_until", dice.uniform(12, 25))
    if dice.random() < 0.5:
        world.later(dice.uniform(0, 16), world.stop_controller, dice.uniform(0.1, 10))
    if dice.random() < 0.5:
        at = dice.uniform(0, 16)
        world.later(at, setattr, world, "api_until", at + dice.uniform(1, 10))
