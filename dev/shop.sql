CREATE TABLE customers (id int PRIMARY KEY, name text NOT NULL, city text);
CREATE TABLE orders (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    customer_id int NOT NULL REFERENCES customers ON UPDATE CASCADE,
    status text NOT NULL DEFAULT 'new',
    amount numeric(10, 2) NOT NULL
);
INSERT INTO customers VALUES (1, 'Corner Cafe', 'Lisbon'), (2, 'Harbour Books', 'Bergen');
INSERT INTO orders (customer_id, amount) VALUES (1, 19.90), (2, 240.00), (2, 7.50);
