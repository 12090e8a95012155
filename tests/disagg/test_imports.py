"""import-linter leaves out the imports under `TYPE_CHECKING`, so a circle could hide there."""

import grimp


def test_the_disagg_package_has_no_import_circle_even_among_types():
    graph = grimp.build_graph("disagg", exclude_type_checking_imports=False, cache_dir=None)
    packages = [module for module in graph.modules if graph.find_children(module)]
    assert "disagg.control" in packages
    for package in packages:
        assert not graph.nominate_cycle_breakers(package)
