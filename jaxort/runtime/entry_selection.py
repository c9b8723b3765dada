"""Selects the disk cache's entries that a session may use, and explains why there are none."""

import logging

from jaxort.runtime.disk_cache import CacheEntry, DiskCache, warn_once
from jaxort.runtime.provenance import Provenance, Requirements

logger = logging.getLogger(__name__)


def select_entries(cache: DiskCache, requirements: Requirements) -> list[CacheEntry]:
    """Returns the entries of `cache` that meet `requirements`."""
    entries = cache.list_entries()
    usable = [entry for entry in entries if not requirements.find_mismatches(entry.provenance)]
    if not usable and cache.is_named and not cache.is_export:
        provenances = [entry.provenance for entry in entries] or cache.list_provenances()
        if reason := _explain_cache_miss(provenances, requirements):
            warn_once(
                f"The programs in {cache.directory} do not match, so jaxort compiles: {reason}."
            )
    return usable


def log_thread_count(entry: CacheEntry, requirements: Requirements) -> None:
    """Reports that `entry` was planned for another thread count than the session's."""
    planned, available = entry.provenance.thread_count, requirements.expected.thread_count
    message = (
        f"A program from {entry.path.parent} was planned for a thread count of {planned}, and so "
        f"uses {min(planned, available)} of the {available} available here."
    )
    if 0 < 2 * planned <= available:
        warn_once(f"{message} Run `jaxort compile --threads {available}` to use all of them.")
    elif planned != available:
        logger.info("%s", message)


def _explain_cache_miss(provenances: list[Provenance], requirements: Requirements) -> str:
    """Returns the mismatches of the closest provenance, or "" if the miss is an ordinary one."""
    mismatches = [(p, requirements.find_mismatches(p)) for p in provenances if p.settings]
    if any(provenance.is_exported and not reasons for provenance, reasons in mismatches):
        return "they are for another model, other session options or other inputs"
    closest = min((reasons for _, reasons in mismatches), key=len, default=[])
    return "; ".join(closest)
