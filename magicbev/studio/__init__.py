"""The studio: a thin front end in the browser over `workflows.workbench`."""
