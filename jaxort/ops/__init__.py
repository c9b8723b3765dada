"""What each operator computes, by domain. Importing `catalog` registers all operators."""
