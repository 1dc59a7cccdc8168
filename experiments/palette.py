"""Colours that stay apart, also for colour-blind readers."""

# Okabe and Ito (2008), without the yellow, which is faint on white.
SAFE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
# MLflow's charts have no dashes to tell lines apart, so more follow, from Paul Tol's schemes.
MANY = (
    *SAFE,
    "#882255",
    "#999933",
    "#332288",
    "#999999",
    "#44AA99",
    "#EE3377",
    "#663333",
    "#AA4499",
    "#117733",
    "#DDCC77",
    "#6699CC",
    "#CC3311",
    "#225555",
    "#FFAABB",
    "#BBCC33",
    "#77AADD",
    "#EE8866",
    "#555555",
)
DASHES = ("-", "--", "-.", ":")


def line_style(index: int) -> dict[str, str]:
    """28 lines differ in colour or dashes, and neighbours in both."""
    return {"color": SAFE[index % len(SAFE)], "linestyle": DASHES[index % len(DASHES)]}
