"""What passes work on: the plan, the nodes of a step graph, and analyses of region graphs."""
