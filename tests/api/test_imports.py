import grimp
import numpy as np
from scipy.sparse.csgraph import connected_components


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too."""
    graph = grimp.build_graph("lightning_dfdl", exclude_type_checking_imports=True, cache_dir=None)
    names = np.array(sorted(graph.modules))
    imports = np.array([np.isin(names, list(graph.find_modules_directly_imported_by(name))) for name in names])
    _, parts = connected_components(imports, connection="strong")
    assert [names[parts == part].tolist() for part in np.flatnonzero(np.bincount(parts) > 1)] == []
