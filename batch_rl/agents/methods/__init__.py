"""Published methods, one to a file. A config can name the parts of every module in this folder.

They use the public interface, and so are examples for your own. Write `@gin.configurable` where they have `@bindable`.
"""
