"""The bookkeeping of a worker's memory. It hands out page numbers and touches no tensor."""
