"""An optimizer's state: building, saving and restoring it, migrations, and the summary."""
