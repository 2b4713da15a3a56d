"""pysteps' motion, extrapolation and STEPS. Jobs for `harness.peer`; shifts are pixels a step."""

from pysteps import motion, nowcasts
from pysteps.extrapolation.semilagrangian import extrapolate


def tracking(frames):
    method = motion.get_method("LK")
    return lambda: method(frames)


def advecting(cloud, shift, steps):
    return lambda: extrapolate(cloud, shift, steps)


def evolving(frames, shift, steps, members, threshold, minutes, kilometres):
    """As in pysteps' own examples, from three frames. Values under `threshold` are dry."""
    method = nowcasts.get_method("steps")
    return lambda: method(
        frames,
        shift,
        steps,
        n_ens_members=members,
        n_cascade_levels=6,
        precip_thr=threshold,
        kmperpixel=kilometres,
        timestep=minutes,
        noise_method="nonparametric",
        vel_pert_method="bps",
        mask_method="incremental",
        domain="spectral",
        seed=0,
    )
