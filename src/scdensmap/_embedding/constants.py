"""The hyperparameters of a default embedding, each with the reason for its value.

`benchmarks/mechanisms.py` switches off each mechanism, and docs/benchmarks.md gives the results.
The compiled kernels define seven more: three softening terms and Adam's two decay rates in
`_kernels/epoch.py`, and two Barnes-Hut tolerances in `_kernels/repulsion.py`.
"""

# Initialization
MAX_COARSEST_NODES = 128
"""Each component is coarsened to this many nodes, for which a dense eigensolver is fast."""
MAX_STRESS_NODES = 2500
"""The arrangement is computed for the finest coarse graph with at most this many nodes."""
LANDMARK_COUNT = 200
"""The arrangement preserves the distances to this many cells."""
STRESS_ITERATIONS = 5
"""Iterations of stress majorization, from the first PCs."""
INITIAL_SCALE = 0.5
"""The initial scale relative to the bandwidths. Clusters fragment if they start large."""
COMPONENT_SPACING = 9.0
"""The scale of the centers of disconnected components, which the forces hardly move apart."""
INITIAL_JITTER = 2e-3
"""Relative to the smallest bandwidth. It separates coincident cells, which exert no force."""

# Multilevel optimization
MIN_LEVEL_NODES = 400
"""Coarser graphs are skipped. Their aggregates mix clusters, which scrambles the arrangement."""
COARSE_EPOCH_RATIO = 1.15
"""Epochs on each coarse graph, relative to `n_epochs`. Fewer fragment thin clusters."""
COARSE_STEP_SIZE = 0.2
"""In kernel length scales. Longer steps let clusters cross, so the arrangement is lost."""
COARSE_EXAGGERATION = 16.0
"""The initial factor on attraction on each coarse graph. It rejoins fragmented clusters."""
COARSE_EXAGGERATION_FRACTION = 0.7
"""Exaggeration decays over this fraction of the epochs. An abrupt end would split clusters."""
ARRANGEMENT_SCALE = 6.5
"""Gravity pulls coarse nodes toward the arrangement at this scale over the typical bandwidth."""
COARSE_GRAVITY = 7e-5
"""Per unit of extra attraction. Stronger gravity would fragment thin clusters."""
BASE_GRAVITY = 0.04
"""It holds cells near their coarse positions, or long steps would rotate compact clusters."""
BASE_GRAVITY_FRACTION = 0.2
"""Gravity ends after this fraction of the epochs, so that plain UMAP's clusters can separate."""

# Gaps between clusters
MAX_GAP_EXPANSION = 2.8
"""The largest factor on distances between clusters. Higher values leave cells in the gaps."""
SPRING_STIFFNESS = 300.0
"""Stiff springs make close nodes move together, because a stretched cluster would fragment."""
SPRING_RANGE = 0.65
"""The stiffness decays over this distance, in length scales of the output kernel."""
DIFFUSION_TIME = 0.048
"""Diffusion time per coarse node: enough to cross a cluster, but not a continuous manifold."""
MANIFOLD_SHRINKAGE = 1.0
"""Diffusion reduces the mean log edge length of a continuous manifold by less than this."""
CLUSTER_SHRINKAGE = 1.5
"""Diffusion reduces the mean log edge length of compact clusters by more than this."""
MIN_COMPONENT_GAP = 0.07
"""Packing leaves at least this fraction of the frame's side between components."""
MAX_PACKED_FRACTION = 0.6
"""Packing ends once the components and their margins cover this fraction of the frame."""

# Adaptive output kernel
UNIT_BANDWIDTH_QUANTILE = 0.9
"""Cells with a radius above this quantile have UMAP's bandwidth, and the others a smaller one."""
MAX_INVERSE_BANDWIDTH = 200.0
"""The initial limit. Far above it, float32 could not resolve the cells of a dense cluster."""
FULL_ADAPTATION_WEIGHT = 0.0125
"""Below this density weight all bandwidths tend to 1, so that the result is continuous at λ = 0."""
MAX_RADIUS_Z_SCORE = 3.5
"""Larger radii are winsorized, or those cells would be placed far from all others."""

# Density phase
VISIBLE_RADIUS_STD = 1.0
"""Radii with a smaller standard deviation are magnified, to stand out from random spacing."""
MAX_SLOPE = 1.8
"""The largest magnification of log radii. Higher values draw sparse cells as a halo."""
MAX_RADIUS_RESIDUAL = 2.0
"""The force on a cell stops growing at this error of its log squared radius."""
MAX_FEEDBACK_RESIDUAL = 0.2
"""Clipping bounds the change of σ, and keeps a cluster's sparse rim from compressing its core."""
DENSITY_STEP_SIZE = 1.0
"""The initial step size, relative to the cell's cutoff distance. It decays linearly to 0."""
DENSITY_MOMENTUM = 0.3
"""Adam's β₁. More overshoots, because the radii are updated only every few epochs."""
MAX_RELATIVE_STEP = 0.6
"""Relative to a cell's edge length. Longer steps scatter rare types, whose cutoffs are large."""
NEIGHBORHOOD_SIZE = 32
"""The cell count within an embedding radius. Fewer add noise, and more add run time."""
CROWDING_WEIGHT = 0.033
"""Much lower values leave spurious clumps. Much higher ones inflate clusters until they touch."""
BIOLOGICAL_WEIGHT_FACTOR = 2.0
"""The factor on a biological map's density weight, since its spacing is read quantitatively."""
BIOLOGICAL_CROWDING_WEIGHT = 0.064
"""At `CROWDING_WEIGHT`, clusters of a biological map are too small to show their spacing."""
CROWDING_UPDATE_INTERVAL = 3
"""In epochs. Updating the embedding radii costs more than an epoch, and they change slowly."""

# densMAP
UMAP_DENSITY_SCALE = 0.24
"""The factor on λ. It is below 1 because the adaptive kernel already preserves most density."""
UMAP_BANDWIDTH_GAIN = 17.0
"""The change of log 1/σ per unit of residual, over the phase. Higher values cause clumps."""
UMAP_CONTRACTION_WEIGHT = 0.04
"""A loss on each cell's edge radius. It raises recall, and higher values distort wide radii."""
UMAP_INITIAL_STEP_SIZE = 1.3
"""In kernel length scales. It lets a cell leave an incorrectly assigned aggregate."""
NEGATIVE_SAMPLE_COUNT = 12
"""Samples per cell and epoch. Their total weight is fixed, so a higher count only reduces noise."""
LOCAL_SAMPLE_COUNT = 2
"""Extra samples that are close in the graph. Rare types are seldom sampled, and would collapse."""
LOCAL_REPULSION_FRACTION = 0.06
"""The total weight of the local samples, relative to that of the negative samples."""
EPOCHS_BY_CELL_COUNT = {1000: 330, 2500: 100, 20_000: 100, 100_000: 130}
"""Interpolated. Small data have cheap epochs, and large data need more for density to converge."""

# den-SNE
TSNE_DENSITY_SCALE = 4.0
"""The factor on λ. The paper's λ = 0.1 is too weak to preserve density against the repulsion."""
TSNE_BANDWIDTH_GAIN = 2.5
"""Lower than for densMAP, because uneven bandwidths cost t-SNE more recall."""
TSNE_EXAGGERATION_FRACTION = 0.3
"""Exaggeration decays over this fraction of the epochs. An abrupt end would split clusters."""
TSNE_SAMPLED_FRACTION = 0.6
"""This fraction of the epochs uses a sample of the edges. In later epochs it would lower recall."""
TSNE_SAMPLED_EDGES = 40
"""The smallest sample per cell, out of about 140 edges. Half as many fragment sparse clusters."""
TSNE_EDGE_BUDGET = 600_000
"""Edges in a sample. Small data sets get more per cell, since their epochs are cheap."""
TSNE_STEP_COEFFICIENT = 0.06
"""The step size over √n_cells. Adam's step is a length, and the final extent grows as √n_cells."""
TSNE_ANNEALING_FRACTION = 0.3
"""After exaggeration, large step sizes are annealed over this fraction of the epochs."""
TSNE_ANNEALED_CELL_COUNT = 40_000
"""Annealing ends at the step size for this many cells, because longer steps scatter cells."""
TSNE_EARLY_MOMENTUM = 0.9
"""The momentum before the density phase. It is higher because the entire embedding must expand."""
